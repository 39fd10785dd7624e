"""What this machine, or the container on it, allows."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath


def memory_bytes(root: Path = Path("/")) -> int:
    """The least of the machine's memory and the limits of this process's control groups, which only Linux has."""
    limits, groups = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")], root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            top, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            own = PurePosixPath(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # a group without a limit says `max`
                    limits.append(int((root / "sys/fs/cgroup" / top / folder / name).read_text()))
    return min(limits)
