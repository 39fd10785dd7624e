"""What the worker does for a command. `pipeline` is the heart of it."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from opdrift.core import reads
from opdrift.core.job import Job, Work
from opdrift.core.progress import Progress
from opdrift.core.recipe import Recipe
from opdrift.engine.startup import held_threads, import_executorch, runtime_within_quota

_asked: Counter[tuple[str, str]] = Counter()


def warm_up(work: Work, job: Job, arguments: tuple[Any, ...], progress: Progress) -> None:
    """Do once, in the worker itself, what every fork would do again. None of the user's code runs here."""
    import_executorch()
    held_threads()
    _functions()
    from opdrift.engine.lower import cache
    from opdrift.engine.lower.lowerer import Lowerer
    from opdrift.engine.remedy.subgraph_runner import SubgraphRunner

    recipe = Recipe(job.recipe.target, job.recipe.precision, options=job.recipe.options)
    cache.code_of(recipe)  # before the backend is imported, since every fork runs the code that is loaded now
    _asked[recipe.target, recipe.precision] += 1
    # It costs a single check more than it saves.
    if _asked[recipe.target, recipe.precision] == 2:
        progress("backend", "trying the backend on a trivial model")
        with suppress(Exception):  # the job will tell
            SubgraphRunner(Lowerer(recipe), job).warm_up()
    if job.workspace.reads:
        reads.loaded()


def do(work: Work, job: Job, arguments: tuple[Any, ...], progress: Progress) -> Any:
    import torch

    from opdrift.engine.graph import spilling

    spilling.store.limit(job.workspace.max_memory)
    torch.set_num_threads(held_threads())
    with runtime_within_quota(), _noting_reads(job, job.workspace.reads) if job.workspace.reads else nullcontext():
        return _functions()[work](job, *arguments, progress)


def _noting_reads(job: Job, into: Path) -> AbstractContextManager[None]:
    """A lowering from the cache rests on the backend's code too, though it opens none."""
    from opdrift.engine.lower import cache

    store = cache.LoweringCache.from_environment()
    own = (job.folder, job.workspace.shared, store.folder if store else None)
    return reads.noted(into, cache.code_of(job.recipe), [folder for folder in own if folder])


def _functions() -> dict[Work, Callable[..., Any]]:
    from opdrift.engine.jobs import compile, device_export, dump, fix, pipeline, remedies, surveying

    return {
        "diagnose": pipeline.diagnose,
        "locate": remedies.locate,
        "reduce": remedies.reduce,
        "fix": fix.mend,
        "compile": compile.compile_model,
        "dump": dump.dump,
        "write_kit": device_export.write_kit,
        "write_inputs": device_export.write_inputs,
        "read_pte": device_export.read_pte,
        "unbundle": device_export.unbundle,
        "bundle": device_export.bundle,
        "draw": surveying.draw,
        "try_cases": surveying.try_cases,
        "write_case": surveying.write_case,
    }
