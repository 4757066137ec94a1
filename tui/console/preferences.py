"""What the operator keeps between runs: remapped keys and the theme."""

import contextlib
import tomllib
from pathlib import Path

import msgspec

from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.filesystem import write_atomically
from voirdire.engine.core.paths import get_data_directory
from voirdire.engine.readers.files import read_text


def load_keymap() -> dict[str, str]:
    if not (path := get_data_directory() / "keys.toml").exists():
        return {}
    try:
        keys = msgspec.convert(tomllib.loads(read_text(path)), dict[str, str])
    except (ValueError, RecursionError) as error:
        raise BadInput(f'{path} must have lines such as auto = "g": {error}') from error
    if not all(key.strip() for listed in keys.values() for key in listed.split(",")):
        raise BadInput(f'{path} has an empty key. The comma is called "comma".')
    return keys


def load_theme() -> str:
    return read_text(_get_theme_path()) if _get_theme_path().exists() else ""


def save_theme(name: str) -> None:
    with contextlib.suppress(OSError):  # a full disk is no reason to refuse a colour
        write_atomically(_get_theme_path(), name.encode())


def _get_theme_path() -> Path:
    return get_data_directory() / "theme"
