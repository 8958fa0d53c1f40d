"""Replacing a file all at once."""

import errno
import os
import secrets
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_RETRY_DELAYS = (0.01, 0.05, 0.25, 1.0) if os.name == "nt" else ()


def write_atomically(path: Path, write: Callable[[BinaryIO], None]) -> None:
    """Write beside the file, flush to the disk, then rename: readers see the old file or the new, never a part."""
    target = Path(os.path.realpath(path))  # a link to the latest checkpoint stays a link
    mode = _mode_of(target, path)
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")
    try:
        with open(temporary, "xb") as file:
            if mode is not None:
                with suppress(OSError):  # some network drives have no modes
                    os.chmod(temporary, mode)
            write(file)
            file.flush()
            os.fsync(file.fileno())
        _replace(temporary, target)
    except BaseException as error:
        with suppress(OSError):
            temporary.unlink()
        # PyTorch's writer hides a failed write behind an error of its own.
        cause = error.__context__ if isinstance(error, RuntimeError) else error
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        if isinstance(cause, OSError) and cause.errno:
            outcome = "nothing was saved" if mode is None else "the earlier file is unchanged"
            raise OSError(cause.errno, f"{cause.strerror} ({outcome})", str(path)) from None
        raise
    _sync_folder(target.parent)


def _mode_of(target: Path, path: Path) -> int | None:
    """The permissions of the file to be replaced, if there is one."""
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "The folder to save in does not exist", str(target.parent))
    if not target.exists():
        return None
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "This is a folder: add a file name", str(path))
    if not target.is_file():
        raise OSError(errno.EINVAL, "Not a regular file, so it cannot be replaced", str(path))
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only", str(path))
    return stat.S_IMODE(target.stat().st_mode)


def _replace(temporary: Path, target: Path) -> None:
    for delay in _RETRY_DELAYS:  # Windows refuses while another process has the file open
        with suppress(PermissionError):
            return os.replace(temporary, target)
        time.sleep(delay)
    return os.replace(temporary, target)


def _sync_folder(folder: Path) -> None:
    """Make the rename outlast a power cut, where the system allows it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
