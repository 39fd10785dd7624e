"""Tags that ride through passes in `meta["custom"]`.

`origin` names the exported operators that a node was made of. `holds` names the value of an earlier
graph that it stands for. Passes copy both to every piece of a decomposition, so the last piece is the
holder. When a pass puts one node in another's place, `following` hands the tags over.
"""

import re
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import fx

from opdrift.core.errors import chain_of
from opdrift.engine.graph.operators import name_of
from opdrift.engine.graph.quantization import is_conversion, is_quantize
from opdrift.engine.hooks import hooked

REPLACE = "torch.fx:Node.replace_all_uses_with"
REWIRE = "torch.fx:Node.replace_input_with"

_ORIGIN = "opdrift_origin"
_METHOD = "opdrift_method"
_HOLDS = "opdrift_holds"
_LONGEST_FUSION = 12


def read_tag(node: fx.Node, key: str) -> tuple[str, ...]:
    return tuple((node.meta.get("custom") or {}).get(key, "").split())


def write_tag(node: fx.Node, key: str, names: Iterable[str]) -> None:
    # Nodes share these dictionaries, and only text survives torch.export.save.
    node.meta["custom"] = {**(node.meta.get("custom") or {}), key: " ".join(dict.fromkeys(names))}


def without_tags(custom: Mapping[str, Any]) -> dict[str, Any]:
    # While torch works out a result's shape, it writes into any such dictionary that is there, and so into the tags'.
    strays = ("_torchdynamo_disable",) if custom.get("_torchdynamo_disable_method") == "_ref" else ()
    return {key: value for key, value in custom.items() if not str(key).startswith(("opdrift_", *strays))}


def converts(node: fx.Node) -> bool:
    """Whether the node quantizes or dequantizes. Such nodes carry no tags of their own."""
    return node.op == "call_function" and is_conversion(name_of(node.target))


def origin(node: fx.Node) -> tuple[str, ...]:
    return read_tag(node, _ORIGIN) if node.op == "call_function" and not converts(node) else ()


def set_origin(node: fx.Node, ids: Iterable[str]) -> None:
    write_tag(node, _ORIGIN, ids)


def inherited(node: fx.Node) -> dict[str, Any]:
    """The part of its `meta` for a node that does some of its work."""
    return {key: node.meta[key] for key in ("stack_trace", "nn_module_stack", "custom") if key in node.meta}


def set_method(graph: fx.Graph, name: str) -> None:
    """Each method has ids of its own, so one that is lowered beside others says which it is."""
    for node in filter(origin, graph.nodes):
        write_tag(node, _METHOD, [name])


def method_of(graph: fx.Graph) -> tuple[str, ...]:
    return next(filter(None, (read_tag(node, _METHOD) for node in graph.nodes)), ())


def labels(node: fx.Node) -> tuple[str, ...]:
    """The `holds` tags, each as `<number of the graph>:<name of the value>`."""
    return read_tag(node, _HOLDS) if node.op in ("call_function", "placeholder") and not converts(node) else ()


def set_labels(node: fx.Node, names: Iterable[str]) -> None:
    write_tag(node, _HOLDS, names)


def value_name(label: str) -> str:
    return label.partition(":")[2]


def holders(graph: fx.Graph) -> dict[str, fx.Node]:
    """For each value of the reference graph that a backend's final graph has, the node that has it."""
    found: dict[str, fx.Node] = {}
    for node in graph.nodes:
        for value in map(value_name, labels(node)):
            # What a pass derives from an input copies the input's tags, but not its value.
            if value not in found or found[value].op != "placeholder":
                found[value] = node
    return found


def quantizer_after(node: fx.Node) -> fx.Node | None:
    """The node that quantizes this one's result, if any."""
    return next((user for user in node.users if converts(user) and is_quantize(name_of(user.target))), None)


def origins(graph: fx.Graph) -> dict[fx.Node, tuple[str, ...]]:
    """Every call's origin. One that lost its tag takes that of what it serves, or else of what it reads."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    found = {node: origin(node) for node in calls}
    for node in reversed(calls):
        found[node] = found[node] or next((found[user] for user in node.users if found.get(user)), ())
    for node in calls:
        found[node] = found[node] or next((found[read] for read in node.all_input_nodes if found.get(read)), ())
    return found


@contextmanager
def following() -> Iterator[None]:
    with hooked(REPLACE, _replace), hooked(REWIRE, _rewire):
        yield


def _rewire(original: Any, reader: fx.Node, old_input: fx.Node, new_input: fx.Node) -> Any:
    """Some passes copy a fresh decomposition in, and move the old node's readers over one by one."""
    result = original(reader, old_input, new_input)
    if isinstance(old_input, fx.Node) and not old_input.users and origin(old_input) and _is_fresh(new_input):
        set_labels(new_input, labels(old_input))
        pending = [new_input]
        while pending:
            set_origin(piece := pending.pop(), origin(old_input))
            pending += [n for n in piece.all_input_nodes if _is_fresh(n) and n not in old_input.all_input_nodes]
    return result


def _is_fresh(node: object) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_function" and not converts(node) and not origin(node)


def _replace(original: Any, old: fx.Node, replace_with: fx.Node, *args: Any, **kwargs: Any) -> Any:
    new = replace_with
    if not isinstance(new, fx.Node) or new is old:
        return original(old, new, *args, **kwargs)
    # An inner piece of a decomposition has the tag, but its readers go on to make the value.
    handed = [label for label in labels(old) if any(label not in labels(user) for user in old.users)]
    absorbed = _only_feeds(new, old)
    shared = bool(new.users) and not absorbed
    result = original(old, new, *args, **kwargs)
    if new.op != "call_function" or converts(new):
        return result
    if not origin(new) or absorbed or not shared:
        set_origin(new, origin(new) + origin(old))
    if handed and shared:
        set_labels(new, (*labels(new), *handed))
    elif handed:
        for piece in list(_pieces(new, set(labels(new)) - set(handed))):
            set_labels(piece, handed)
    return result


def _only_feeds(node: fx.Node, reader: fx.Node) -> bool:
    for _ in range(_LONGEST_FUSION):
        if len(node.users) != 1:
            return False
        node = next(iter(node.users))
        if node is reader:
            return True
    return False


def _pieces(last: fx.Node, stale: set[str]) -> Iterator[fx.Node]:
    """The node and the earlier pieces of its operator, none of which may pass for the holder of a lost value."""
    pending, seen = [last], {last}
    while pending:
        yield (node := pending.pop())
        for read in node.all_input_nodes:
            alone = all(user in seen for user in read.users)
            if read not in seen and alone and read.op == "call_function" and stale.intersection(labels(read)):
                seen.add(read)
                pending.append(read)


def at_work(error: BaseException) -> tuple[str, ...]:
    """The origin of the node that an exception's message names, or else that the failing code was working on."""
    error = chain_of(error)[-1]
    frames = reversed([frame for frame, _ in traceback.walk_tb(error.__traceback__)])
    nodes = [value for frame in frames for value in frame.f_locals.values() if isinstance(value, fx.Node)]
    by_name = {node.name: node for graph in dict.fromkeys(n.graph for n in reversed(nodes)) for node in graph.nodes}
    # A plain word, such as `sum`, is more often prose than a node's name.
    named = [by_name[word] for word in re.findall(r"\w+", str(error)) if "_" in word and word in by_name]
    return next(filter(None, map(origin, (*named, *nodes))), ())
