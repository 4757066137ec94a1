"""Keep the traceback of an unexpected failure in a file, so that the screen needs only a line."""

import traceback
from datetime import UTC, datetime

from voirdire.engine.core.errors import VoirdireError, describe_error
from voirdire.engine.core.filesystem import open_for_append
from voirdire.engine.core.paths import get_error_log_path
from voirdire.engine.core.redaction import redact_registered_secrets


def log_exception(error: Exception) -> str:
    """The message to show. A failure that the user cannot act on is logged, and the log named."""
    message = redact_registered_secrets(describe_error(error))
    if isinstance(error, VoirdireError | OSError):
        return message
    entry = f"\n{datetime.now(UTC):%F %T} UTC\n{''.join(traceback.format_exception(error))}"
    try:
        with open_for_append(get_error_log_path()) as file:
            file.write(redact_registered_secrets(entry).encode(errors="replace"))
    except OSError:
        return message
    return f"{message} (details are in {get_error_log_path()})"
