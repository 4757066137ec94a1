"""The data and cache directories. VOIRDIRE_HOME moves them all."""

import os
from pathlib import Path

import platformdirs


def get_data_directory() -> Path:
    """Sessions, the secret seed and grants: nothing here can be rebuilt."""
    moved = os.environ.get("VOIRDIRE_HOME")
    return Path(moved).expanduser() if moved else platformdirs.user_data_path("voirdire")


def get_cache_directory() -> Path:
    moved = os.environ.get("VOIRDIRE_HOME")
    return get_data_directory() / "cache" if moved else platformdirs.user_cache_path("voirdire")


def get_database_path() -> Path:
    return get_data_directory() / "sessions.db"


def get_error_log_path() -> Path:
    return get_data_directory() / "errors.log"
