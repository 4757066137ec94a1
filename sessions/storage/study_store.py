"""Stored studies, and their finished cells."""

from voirdire.engine.core.serialization import decode_json, encode_json
from voirdire.engine.study.grid import Cell, NamedStudy
from voirdire.engine.study.schema import Study
from voirdire.sessions.storage.database import Database, get_timestamp


class StudyStore(Database):
    def list_studies(self) -> list[NamedStudy]:
        """The one that was run last comes first."""
        rows = self._query_rows("SELECT id, settings FROM studies ORDER BY updated DESC")
        with self._translate_errors():
            return [NamedStudy(row["id"], decode_json(row["settings"], Study)) for row in rows]

    def load_cells(self, study: str) -> list[Cell]:
        return self._query_cells("study = ? ORDER BY place", study)

    def find_cell(self, key: str) -> Cell | None:
        return next(iter(self._query_cells("key = ? LIMIT 1", key)), None)

    def save_cell(self, study: NamedStudy, place: int, key: str, cell: Cell) -> None:
        with self._translate_errors(), self._db.atomic():
            self._db.execute(
                "INSERT OR REPLACE INTO studies VALUES (?, ?, ?)",
                [study.id, get_timestamp(), encode_json(study.settings)],
            )
            self._db.execute(
                "INSERT OR REPLACE INTO cells VALUES (?, ?, ?, ?)",
                [study.id, place, key, encode_json(cell)],
            )

    def _query_cells(self, condition: str, value: str) -> list[Cell]:
        rows = self._query_rows(f"SELECT data FROM cells WHERE {condition}", value)
        with self._translate_errors():
            return [decode_json(row["data"], Cell) for row in rows]
