"""Writes a file so that it appears whole or not at all, and leaves nothing behind for good.

The file is first written in a hidden folder beside it, which also catches any temporary file of
the library that writes it. Its writer holds a lock in that folder. The system drops the lock when
the process ends, in whatever way, so a later writer can tell an abandoned draft from a live one.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

_ENDING = ".partial"


def check_writable(path: str | os.PathLike[str]) -> Path:
    """Returns the file that `path` leads to, or raises a `ValueError` that gives only the cause."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise ValueError(f"its folder doesn't exist. No such folder: {target.parent}.")
    if target.exists():
        if not target.is_file():
            kind = "a folder, " if target.is_dir() else ""
            raise ValueError(f"it is {kind}not a regular file. Name a file.")
        # Renaming over a file doesn't ask for its permission, and root has access to every file.
        if not target.stat().st_mode & 0o222 or not os.access(target, os.W_OK):
            raise ValueError("it is write-protected. Choose another name, or make it writable.")
    if not os.access(target.parent, os.W_OK):
        raise ValueError("its folder is read-only.")
    return target


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path to write, which then takes the place and the permissions of `target`."""
    # The name itself may be as long as a name can be.
    prefix = f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}-"
    for abandoned in target.parent.glob(f"{prefix}*{_ENDING}"):
        _remove_unless_held(abandoned)
    with _own_folder(target.parent, prefix) as folder:
        draft = folder / "draft"
        draft.touch()
        # Read before the draft is written, since safetensors leaves it to its owner alone.
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)


@contextlib.contextmanager
def _own_folder(parent: Path, prefix: str) -> Iterator[Path]:
    with contextlib.ExitStack() as stack:
        while True:
            folder = Path(tempfile.mkdtemp(_ENDING, prefix, parent))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                stack.enter_context(_lock(folder))
            except (BlockingIOError, FileNotFoundError):
                continue  # Before it was locked, another writer took it for abandoned.
            except OSError:
                pass  # This file system has no locks, so no other writer removes the folder.
            break
        yield folder


def _remove_unless_held(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if not folder.is_symlink():
            with _lock(folder):
                shutil.rmtree(folder, ignore_errors=True)
            folder.rmdir()  # NFS keeps a folder for as long as a file in it is open.


@contextlib.contextmanager
def _lock(folder: Path) -> Iterator[None]:
    """Raises `BlockingIOError` if it is held, and `FileNotFoundError` if the folder is gone."""
    path = folder / "lock"
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise FileNotFoundError(path)
        yield
