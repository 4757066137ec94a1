"""The seed from which this installation draws its secret prompts."""

import secrets

from voirdire.engine.core.errors import VoirdireError
from voirdire.engine.core.filesystem import (
    create_file_lock,
    write_atomically,
)
from voirdire.engine.core.paths import get_data_directory


def load_secret_seed() -> int:
    """This home's own seed, so that a suspect's owner cannot foresee the queries."""
    path = get_data_directory() / "secret-seed"
    with create_file_lock(path.with_suffix(".lock")):
        if not path.exists():
            write_atomically(path, str(secrets.randbits(128)).encode())
    try:
        return int(path.read_text())
    except ValueError:
        raise VoirdireError(f"{path} is damaged. Restore it, or delete it for a new one.") from None
