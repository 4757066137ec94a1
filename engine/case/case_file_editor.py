"""A case that is being written: what was typed, laid over the file that it came from, if any."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

lazy import tomlkit

from voirdire.engine.case.credentials import redact_model_url
from voirdire.engine.case.loader import LoadedCase, load_case
from voirdire.engine.case.schema import (
    ROLES,
    Case,
    build_case,
    merge_settings,
    read_settings,
    require_distinct_labels,
    resolve_model_path,
)
from voirdire.engine.core.errors import BadInput

Settings = dict[str, Any]


class CaseDraft:
    """`form_settings` has the settings that a form edits.

    A model stands in it as its name alone.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path, self._file_settings = path, read_settings(path) if path else {}
        case = merge_settings(self._file_settings)
        self.form_settings: Settings = {
            "title": case.title,
            "budget": case.budget,
            "methods": list(case.methods),
        }
        for role in ROLES:
            self.form_settings[role] = [
                e.name or redact_model_url(e.model, e.key_env) for e in case.get_entries(role)
            ]

    def validate_case(self, typed: Settings) -> Case:
        require_distinct_labels(
            case := build_case(
                self._file_settings | self._compute_changes(typed, self._file_settings)
            )
        )
        return case

    def load_edited_case(self, typed: Settings) -> LoadedCase:
        """A file's models and queries gain no permission by having passed through the form."""
        self.validate_case(typed)
        return load_case(self.path, edits=self._compute_changes(typed, self._file_settings))

    def save(self, typed: Settings, path: Path) -> None:
        """Only its own file is ever replaced, and that keeps its comments."""
        self.validate_case(typed)
        if self.path and path.resolve().parent != self.path.resolve().parent:
            raise BadInput(f"Its paths are relative to {self.path.parent}, so save it there.")
        for role in ROLES:
            if any(
                redact_model_url(m) != m for m in typed[role] if m not in self.form_settings[role]
            ):
                raise BadInput(
                    "An address holds a secret, which is never stored. Use a key variable."
                )
        document = tomlkit.parse(self.path.read_text("utf-8-sig") if self.path else "")
        document.update(self._compute_changes(typed, document.unwrap()))
        content = tomlkit.dumps(document).encode()
        if self.path and path.resolve() == self.path.resolve():
            with tempfile.TemporaryDirectory(dir=path.resolve().parent) as folder:
                Path(shutil.copy(path, folder)).write_bytes(content)
                (Path(folder) / path.name).replace(path.resolve())
        else:
            with path.open("xb") as file:
                file.write(content)

    def _compute_changes(self, typed: Settings, written: Settings) -> Settings:
        """A model that the file has keeps its table."""
        changes = {key: value for key, value in typed.items() if value != self.form_settings[key]}
        for role in changes.keys() & ROLES:
            entries = written.get(role, [])
            entries = entries if isinstance(entries, list) else [entries]
            known = dict(zip(self.form_settings[role], entries, strict=True))
            changes[role] = [
                known.get(name) or resolve_model_path(name, Path.cwd()) for name in changes[role]
            ]
        return changes
