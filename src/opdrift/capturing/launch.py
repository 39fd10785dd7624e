"""The process of `opdrift run`: `launch FOLDER MAX_SAMPLES SEQUENCE [-m] SCRIPT ARGS...` runs as Python would."""

import runpy
import sys
import traceback
import types
from pathlib import Path

from opdrift.capturing.recorder import ScriptRecorder


def main(root: str, most_samples: str, sequence: str, *command: str) -> int:
    recorder = ScriptRecorder(Path(root), int(most_samples))
    try:
        with recorder:
            _run(*command)
    except Exception as error:
        frames = error.__traceback__
        while (
            frames
            and frames.tb_next
            and frames.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>", runpy.__file__)
        ):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    finally:
        if not isinstance(sys.exception(), KeyboardInterrupt):
            recorder.finish(bool(int(sequence)))
    return 0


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
