"""Refuse a problem that is too large, before anything is allocated."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import refcheck
from refcheck_kernels.driving.options import on_emulator, on_gpu

# For each version of cgroups: the mount, the limit, the use, and the part of it that is file cache.
_CGROUP_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = (
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
)


def _field(path: Path, name: str) -> int:
    """The number after `name` in a file of names and numbers."""
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


def _room_in_cgroups(root: Path) -> Iterator[int]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, use, cache = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(group.lstrip("/"))
        # Any ancestor may set the limit, and a container sees its own group at the top.
        for folder in (root / mount / level for level in (own, *own.parents)):
            try:
                room = int((folder / limit).read_text())
            except (OSError, ValueError):
                continue
            with contextlib.suppress(OSError, ValueError):
                room -= int((folder / use).read_text())
                room += _field(folder / "memory.stat", cache)
            yield max(room, 0)


def free_host_bytes(root: Path = Path("/")) -> int:
    """The least of what the machine and this process's cgroups have left."""
    try:
        machine = 1024 * _field(root / "proc/meminfo", "MemAvailable:")
    except (OSError, ValueError):
        try:
            machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        except (AttributeError, OSError, ValueError):
            machine = sys.maxsize
    return min([machine, *_room_in_cgroups(root)])


def _amount(count: int) -> str:
    if count >= 2**60:
        return "over 1 EiB"
    power = min(max(int(count).bit_length() - 1, 20) // 10, 5)
    return f"{count / 1024**power:.1f} {'KMGTP'[power - 1]}iB"


def _require(needed: int, free: int, place: str) -> None:
    if needed > free:
        raise refcheck.UsageError(
            f"the problem is too large: it needs {_amount(needed)} of {place} memory, "
            f"and {_amount(free)} is free; choose smaller sizes"
        )


def require_memory(options: argparse.Namespace, host_bytes: int, device_bytes: int = 0) -> None:
    """Raise UsageError unless both fit. On the emulator, device memory is the host's too."""
    _require(host_bytes + device_bytes * on_emulator(options), free_host_bytes(), "host")
    if device_bytes and on_gpu(options):
        from numba import cuda

        _require(device_bytes, int(cuda.current_context().get_memory_info().free), "GPU")
