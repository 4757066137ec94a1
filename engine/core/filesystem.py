"""Private directories, locks and atomic writes."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

lazy from filelock import BaseFileLock, FileLock

from voirdire.engine.core.paths import (
    get_data_directory,
)

PRIVATE_FILE_MODE = 0o600
# All that voirdire makes in its home. The folder may hold other things, which are left alone.
MANAGED_FILE_PATTERNS = (
    "sessions.*",
    "secret-seed*",
    "grants.*",
    "locks",
    "locks/*",
    "cache",
    "cache/*",
    "catalogue.*",
    "tokenizers.json",
)


def create_private_directory(folder: Path) -> None:
    """Make a folder of ours, or close one that is open to others."""
    home = get_data_directory()
    if folder.parent == home:
        create_private_directory(home)
    folder.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    mode = folder.stat().st_mode
    if mode & (stat.S_IRWXG | stat.S_IRWXO):
        inside = [path for pattern in MANAGED_FILE_PATTERNS for path in folder.glob(pattern)]
        # A folder with the sticky bit, such as /tmp, is shared on purpose.
        for path in inside if mode & stat.S_ISVTX else (*inside, folder):
            with suppress(OSError):
                path.chmod(path.stat().st_mode & stat.S_IRWXU)


def open_for_append(path: Path) -> IO[bytes]:
    create_private_directory(path.parent)
    return os.fdopen(
        os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, PRIVATE_FILE_MODE), "ab", 0
    )


def create_file_lock(path: Path, blocking: bool = True) -> BaseFileLock:
    create_private_directory(path.parent)
    return FileLock(path, mode=PRIVATE_FILE_MODE, blocking=blocking)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file of ours so that a kill leaves the old one or the new one."""
    create_private_directory(path.parent)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.touch(mode=PRIVATE_FILE_MODE)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
