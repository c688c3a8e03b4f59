"""Writing a file so that its path always holds either all of the old content or all of the new."""

import hashlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike, guard: AbstractContextManager | None = None) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` if the block ends without an error.

    It is written beside `path` under a hidden name. Only a process that is killed leaves it behind,
    and the next write to `path` removes it. `guard` surrounds the replacement itself, during which
    no other process that uses this function can replace the file.
    """
    with _temporary(path) as (target, temporary):
        with open(temporary, "xb") as file:
            with suppress(OSError):  # Not every file system has locks.
                _lock(file)
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        with _turn_in(target.parent), guard or nullcontext():
            os.replace(temporary, target)


@contextmanager
def _turn_in(folder: Path) -> Iterator[None]:
    """Hold a folder's lock, and then flush the folder. Not every system can do either."""
    with ExitStack() as stack:
        descriptor = None
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            _lock(descriptor, waits=True)
        yield
        if descriptor is not None:
            with suppress(OSError):
                os.fsync(descriptor)


def check_writable(path: PathLike) -> None:
    """Raise now what `replacing` would raise for a missing folder or a lack of permission."""
    with _temporary(path) as (_, temporary):
        temporary.touch(exist_ok=False)


@contextmanager
def _temporary(path: PathLike) -> Iterator[tuple[Path, Path]]:
    target = Path(os.path.realpath(Path(path).expanduser()))
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is a folder or a device. Name a file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"Cannot write {path}: the file is read-only.")
    # A digest, as the name itself may be too long to add to.
    stem = f".gibbs-jax-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}"
    for stale in target.parent.glob(f"{stem}-*.tmp"):
        with suppress(OSError):
            if not _is_in_use(stale):
                stale.unlink()
    temporary = target.with_name(f"{stem}-{secrets.token_hex(4)}.tmp")
    try:
        yield target, temporary
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def _lock(file: BinaryIO | int, waits: bool = False) -> None:
    """The lock ends with its process. Windows needs none, as it deletes no file that is open."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))


def _is_in_use(temporary: Path) -> bool:
    try:
        with open(temporary, "r+b") as file:
            _lock(file)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
