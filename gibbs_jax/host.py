"""What this process has of its host: cores, memory and Ctrl-C."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def held_interrupt(once: bool = False) -> Iterator[threading.Event]:
    """Ctrl-C inside only sets the event. With `once`, a second one interrupts as usual."""
    pressed = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield pressed
        return

    def note(*_: object) -> None:
        pressed.set()
        if once:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def finishing() -> Iterator[None]:
    """Ctrl-C takes effect only when the block has ended."""
    with held_interrupt() as pressed:
        yield
    if pressed.is_set():
        raise KeyboardInterrupt


def _proc_bytes(path: str, name: str) -> int:
    return 1024 * int(Path(path).read_bytes().split(f"{name}:".encode())[1].split()[0])
