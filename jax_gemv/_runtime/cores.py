"""How many cores this process can keep busy."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path


def allowed() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _quotas(root: Path) -> Iterator[float]:
    """Of the process's control groups and those above them, in either version of the files."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents)):
            with contextlib.suppress(OSError):
                time, period = " ".join((folder / name).read_text() for name in names).split()
                if time not in ("max", "-1"):
                    yield int(time) / int(period)


@functools.cache
def quota(root: Path = Path("/")) -> int | None:
    """The whole cores that a container allows. More threads would spin its time away, and stall."""
    try:
        return min((max(int(cores), 1) for cores in _quotas(root)), default=None)
    except OSError:
        return None
