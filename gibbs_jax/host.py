"""What this process has of its host: cores, memory, Ctrl-C and a folder of its own."""

import os
import signal
import stat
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


def private_folder(path: str | os.PathLike[str]) -> Path:
    """Make a folder if need be, and raise unless only this user can change what it holds."""
    folder = Path(path).expanduser().resolve()
    for place in reversed([folder, *folder.parents]):
        if not place.is_dir():
            place.mkdir(mode=0o700, exist_ok=True)
    if sys.platform == "win32":  # Its modes say nothing of who may write.
        return folder
    is_closed = not folder.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH)
    for place in (folder, *folder.parents, *folder.iterdir()):
        status, writers = place.lstat(), stat.S_IWGRP | stat.S_IWOTH
        if (
            place != folder and status.st_gid == os.getegid()
        ):  # Many systems give each user a group.
            writers = stat.S_IWOTH
        # In a sticky folder such as /tmp, nobody can replace what another owns.
        is_sticky = place in folder.parents and status.st_mode & stat.S_ISVTX
        is_safe = is_sticky or (place.parent == folder and is_closed)
        if status.st_uid not in (0, os.geteuid()) or (status.st_mode & writers and not is_safe):
            raise PermissionError(
                f"Other users can write to {place}, and so could have code run from {folder}. "
                "Name a new folder that only you can write to."
            )
    return folder


def _proc_bytes(path: str, name: str) -> int:
    return 1024 * int(Path(path).read_bytes().split(f"{name}:".encode())[1].split()[0])
