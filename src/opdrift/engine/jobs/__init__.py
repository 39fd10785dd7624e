"""What the worker does for a command. `pipeline` is the heart of it."""

from collections.abc import Callable
from typing import Any

from opdrift.core.isolation import Progress
from opdrift.core.job import Work
from opdrift.engine.startup import import_executorch


def do(work: Work | Callable[..., Any], arguments: tuple[Any, ...], progress: Progress) -> Any:
    import_executorch()  # first, since it is quicker than the plain import that the next line would cause
    from opdrift.engine.jobs import compile, dump, handing_out, pipeline, remedies

    functions: dict[Work, Callable[..., Any]] = {
        "diagnose": pipeline.diagnose,
        "locate": remedies.locate,
        "reduce": remedies.reduce,
        "fix": remedies.mend,
        "compile": compile.compile_model,
        "dump": dump.dump,
        "write_kit": handing_out.write_kit,
        "write_inputs": handing_out.write_inputs,
        "read_pte": handing_out.read_pte,
    }
    return (work if callable(work) else functions[work])(*arguments, progress)
