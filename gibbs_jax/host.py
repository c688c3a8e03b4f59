"""How many cores and how much memory this process may use."""

import os
import sys
from pathlib import Path


def available_cores() -> int:
    """The cores that this process may use, which `taskset` or a scheduler may have narrowed."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def available_memory() -> int:
    """Free bytes on the machine, or within this container's limit if that is less."""
    if sys.platform != "linux":
        import psutil

        return psutil.virtual_memory().available
    free = _proc_bytes("/proc/meminfo", "MemAvailable")
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if Path(path).exists() and (limit := Path(path).read_text().strip()).isdigit():
            free = min(free, int(limit) - _proc_bytes("/proc/self/status", "VmRSS"))
    return free


def _proc_bytes(path: str, name: str) -> int:
    return 1024 * int(Path(path).read_bytes().split(f"{name}:".encode())[1].split()[0])
