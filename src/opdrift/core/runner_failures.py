"""What a failed run's log says, and the way out where the failure is a known one."""

import re

from opdrift.core.errors import DeviceFailed, OutOfMemory

LOG = "artifacts/runner.log"

_MEMORY = (
    r"Failed to allocate (scratch buffer|input file)|Memory allocation failed|bad_alloc|[Oo]ut of (device )?memory"
)
_MORE_MEMORY = "The device ran out of memory. Build the runner with larger pools, or use smaller inputs."
# The messages are those of ExecuTorch's runtime and runners, of Arm's FVP, and of adb, ssh and the device's shell.
_WAYS_OUT = {
    _MEMORY: _MORE_MEMORY,
    r"Backend \w+ is not registered": "Build the runner with that backend.",
    r"Missing operator|kernel '\S+' not found": "Build the runner with that operator's kernel.",
    r"unknown command line flag": "Use a runner of the release of ExecuTorch that is installed here.",
    r"Exec format error|not executable:|Syntax error.* unexpected": "The runner is built for another kind of machine.",
    r"while loading shared libraries|CANNOT LINK EXECUTABLE": "Send that library too, with --push inside --runner.",
    r"Ethos-U invocation failed|Hard fault": "Check that the runner has the program's Ethos-U and memory mode.",
    r"Permission denied \(": "opdrift cannot type a password. Set up a key with ssh-copy-id, or name one with -i.",
    r"Host key verification failed": "Connect once with ssh yourself, and check the host's key.",
    r"Could not resolve hostname|Connection (refused|timed out)|No route to host": "Check the host's name and port.",
    r"No space left on device": "Free some space there. opdrift's files are in a folder named opdrift-files.",
}


def failure(sample: object, reason: str, log: str = "", cause: str = "crash", killed: bool = False) -> DeviceFailed:
    """Linux has a program `killed` when memory runs out, and logs that elsewhere."""
    lines = [line.strip()[:400] for line in log.splitlines() if line.strip()]
    known = ((line, way) for sign, way in _WAYS_OUT.items() for line in lines if re.search(sign, line))
    said, way_out = next(known, (" | ".join(lines[-3:]), ""))
    evidence = filter(None, (said and f"It said: {said}", way_out, f"The log is {LOG}."))
    kind = OutOfMemory if killed or way_out is _MORE_MEMORY else DeviceFailed
    return kind(f"The runner failed on sample {sample}: {reason}", *evidence, cause=cause)
