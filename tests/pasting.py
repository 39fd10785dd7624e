"""Pastes the lines of a fix into a script's text, by their comments alone, as a user would."""

import re

# What each part's comment begins with, and the line of a script that it then goes before.
PLACES = {
    "Before prepare_pt2e": r"prepared = prepare_pt2e",
    "After making each partitioner": r"lowered = to_edge",
    "Before to_edge_transform_and_lower_to_qnn": r"lowered = qnn\.",
    "Before to_executorch": r".*to_executorch\(",
}


def pasted(script, snippet, recipe="out/recipe.json"):
    if snippet.startswith("# At the top"):
        return snippet.replace('"recipe.json"', repr(str(recipe))) + "\n" + script
    for part in re.split(r"(?m)^(?=# (?:Before|After) .*:$)", snippet)[1:]:
        heading = part.splitlines()[0]
        (place,) = (line for start, line in PLACES.items() if heading.startswith(f"# {start}"))

        def before(line, part=part):
            return "".join(f"{line[1]}{text}\n" for text in part.splitlines()) + line[0]

        script, count = re.subn(rf"(?m)^( *){place}", before, script)
        assert count, heading
        if given := re.search("must then be given (.*):", heading):
            script = re.sub(r"(lower_to_qnn\(program, None, specs)", rf"\1, {given[1]}", script)
    return script
