"""What this machine, or the container on it, allows."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import psutil

_BYTES_A_LOWERING = 4 << 30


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


def cores() -> int:
    """Those that this process may use, within a container's CPU quota."""
    import loky  # most commands never ask

    return int(loky.cpu_count())


def lowerings_at_once() -> int:
    """Each needs a core, and memory of its own."""
    return max(1, min(cores(), memory_bytes() // _BYTES_A_LOWERING))


def resident_bytes(process: int, above: int = 0) -> int:
    """The memory of a process and all below it. On Linux, a page that several of them share counts once.

    That is slow to find, so where a quick count of every page stays within `above`, that count is returned.
    """
    quick: dict[psutil.Process, Any] = {}
    with suppress(psutil.Error):
        for each in (top := psutil.Process(process), *top.children(recursive=True)):
            with suppress(psutil.Error):
                # Until a child has started its own program, it reports its parent's pages.
                if (counts := each.memory_info()) not in quick.values():
                    quick[each] = counts
    total = sum(counts.rss for counts in quick.values())
    if total <= above or not psutil.LINUX:
        return int(total)
    total = 0
    for each in quick:
        with suppress(psutil.Error):
            total += each.memory_full_info().pss
    return int(total)
