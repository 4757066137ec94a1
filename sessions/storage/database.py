"""The one SQLite file: opening it, migrating it, and saying what is wrong with it."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import sqlite_utils

from voirdire.engine.core.errors import VoirdireError
from voirdire.engine.core.filesystem import PRIVATE_FILE_MODE, create_file_lock
from voirdire.engine.core.paths import get_database_path
from voirdire.sessions.storage.migrations import MIGRATIONS


class Database:
    def __init__(self) -> None:
        self._path = get_database_path()
        with self._translate_errors(), create_file_lock(self._path.with_suffix(".lock")):
            if not self._path.exists():  # SQLite gives its journal the same mode
                self._path.touch(PRIVATE_FILE_MODE)
            connection = sqlite3.connect(self._path, timeout=30)
            self._db = sqlite_utils.Database(connection, execute_plugins=False)
            known = {step.name for step in MIGRATIONS.pending(sqlite_utils.Database(memory=True))}
            if {step.name for step in MIGRATIONS.applied(self._db)} - known:
                raise VoirdireError(f"{self._path} was written by a newer voirdire. Upgrade.")
            self._db.enable_wal()
            MIGRATIONS.apply(self._db)

    def close(self) -> None:
        self._db.close()

    def _query_rows(self, sql: str, *parameters: object) -> list[dict[str, Any]]:
        with self._translate_errors():
            return list(self._db.query(sql, parameters))

    @contextmanager
    def _translate_errors(self, subject: str = "A record") -> Iterator[None]:
        """Translate SQLite's errors, and a failure to decode `subject`, into messages."""
        try:
            yield
        except sqlite3.OperationalError as error:
            raise VoirdireError(
                f"Cannot use {self._path}: {error}. What it already holds is safe."
            ) from error
        except ValueError as error:
            raise VoirdireError(
                f"{subject} in {self._path} cannot be read by this voirdire ({error}). A newer "
                "version may have written it. The rest of the database is unaffected."
            ) from error
        except sqlite3.DatabaseError as error:
            raise VoirdireError(
                f"{self._path} is damaged ({error}) and was left as it is. Move it aside to start "
                "afresh; sqlite3's .recover command may rescue its sessions."
            ) from error


def get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
