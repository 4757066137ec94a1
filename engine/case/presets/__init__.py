"""Cases and recordings that ship in the package."""

from pathlib import Path
from typing import Any

from voirdire.engine.case.schema import Case, merge_settings, read_settings
from voirdire.engine.core.errors import BadInput

PRESET_DIRECTORY = Path(__file__).parent
PRESET_NAMES = tuple(sorted(path.stem for path in PRESET_DIRECTORY.glob("*.toml")))
PRACTICE_SESSION_PATH = PRESET_DIRECTORY / "practice-recording.json.gz"


def load_preset(name: str) -> dict[str, Any]:
    if name not in PRESET_NAMES:
        raise BadInput(f"There is no preset {name}. The presets are: {', '.join(PRESET_NAMES)}.")
    return read_settings(PRESET_DIRECTORY / f"{name}.toml")


def is_practice_case(case: Case) -> bool:
    """Whether its suspects are the practice ones, and so none of the operator's own."""
    shipped = merge_settings(load_preset("practice")).suspects
    return bool(case.suspects) and all(suspect in shipped for suspect in case.suspects)
