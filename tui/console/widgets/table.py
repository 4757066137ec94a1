"""A table of plain text."""

from collections.abc import Sequence

from rich.text import Text
from textual.widgets import DataTable

from voirdire.engine.core.sanitization import escape_control_characters


class TextTable(DataTable[Text]):
    def show_rows(self, rows: Sequence[Sequence[str]]) -> None:
        """The first row is the header."""
        header, *body = (
            [Text(escape_control_characters(cell, keep_newlines=row is rows[0])) for cell in row]
            for row in rows
        )
        cursor = self.cursor_coordinate
        self.clear(columns=True).add_columns(*header)
        self.add_rows(body)
        self.move_cursor(row=cursor.row, column=max(cursor.column, self.fixed_columns))
