"""The process of `opdrift run`: `launch FOLDER [-m] SCRIPT ARGS...`."""

import pickle
import runpy
import sys
import types
from importlib.machinery import PathFinder
from pathlib import Path


def main(root: str, *command: str) -> int:
    # `python -m` has put the working directory first, where a folder could shadow a package.
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    from opdrift.engine.startup import import_executorch

    import_executorch()
    from opdrift.core import capture_folder
    from opdrift.engine.capture.script_tracer import ScriptTracer
    from opdrift.engine.record.sites import as_without_opdrift

    job, most_samples, decode, recipes = pickle.loads(Path(root, capture_folder.REQUEST).read_bytes())
    recorder = ScriptTracer(Path(root), most_samples, job.settings.sequence, recipes)
    try:
        with recorder:
            _run(*command)
    except Exception as error:
        print(as_without_opdrift(error), end="", file=sys.stderr)
        return 1
    finally:
        if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
            _warn_if_shadowed()
            recorder.finish(job, decode)
    return 0


def _warn_if_shadowed() -> None:
    loaded = sys.modules["executorch.exir"].__file__
    package = PathFinder.find_spec("executorch")
    wanted = package and PathFinder.find_spec("executorch.exir", list(package.submodule_search_locations or ()))
    if wanted and wanted.origin != loaded:
        print(
            f"opdrift: the script asks for the ExecuTorch of {wanted.origin}, but got that of {loaded}, "
            "which is loaded first. Put the other on PYTHONPATH.",
            file=sys.stderr,
        )


def _run(first: str, *rest: str) -> None:
    if first == "-m":
        sys.argv = list(rest)
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        sys.path.insert(0, str(Path(first).resolve().parent))
        script = types.ModuleType("__main__")
        script.__file__ = str(Path(first).absolute())
        sys.modules["__main__"] = script
        exec(compile(Path(first).read_bytes(), script.__file__, "exec"), vars(script))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
