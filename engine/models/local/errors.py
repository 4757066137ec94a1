"""Translate library exceptions into errors that name the model and the cause."""

import re
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

lazy from huggingface_hub import errors as hub_errors

from voirdire.engine.core.errors import BadInput, VoirdireError

MAX_MESSAGE_LENGTH = 300
# Only CUDA raises torch.OutOfMemoryError. The CPU, MPS and cuBLAS raise RuntimeError.
OUT_OF_MEMORY = re.compile(
    r"out of memory|can(not|'t) allocate memory|not enough memory|ALLOC_FAILED|Invalid buffer size",
    re.IGNORECASE,
)


class CheckpointError(Exception):
    """Why a checkpoint cannot be loaded exactly. `translate_load_errors` adds the model's name."""


@contextmanager
def translate_load_errors(
    model_name: str, component: str = "", is_trusted: bool = False
) -> Iterator[None]:
    """Suppress warnings and raise only VoirdireError. `component` is, for example, "tokenizer"."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except VoirdireError:
        raise
    except CheckpointError as error:
        raise BadInput(f"Cannot load {model_name}: {error}") from error
    except Exception as error:
        if not is_trusted and re.search("trust_remote_code|weights_only", str(error)):
            raise BadInput(
                f"Loading {model_name} would run code that comes with it. "
                "If you trust its author, add --trust-model-code."
            ) from error
        error_class = VoirdireError if is_out_of_memory(error) else BadInput
        subject = f"the {component} of {model_name}" if component else model_name
        raise error_class(f"Cannot load {subject}: {summarize_error(error)}") from error


@contextmanager
def translate_hub_errors(model_name: str, repository: str, revision: str | None) -> Iterator[None]:
    """Raise only VoirdireError, so that a caller can continue without an optional model."""
    try:
        yield
    except VoirdireError, KeyboardInterrupt, SystemExit:
        raise
    except BaseException as error:  # a panic in a Rust extension is not an Exception
        raise _build_hub_error(error, model_name, repository, revision) from error


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error`, or an exception that caused it, is a failed allocation on any device."""
    return any(
        "MemoryError" in type(cause).__name__ or OUT_OF_MEMORY.search(str(cause))
        for cause in _list_causes(error)
    )


def summarize_error(error: BaseException) -> str:
    """The message on one line. Libraries often give the cause after the first line."""
    message = textwrap.shorten(str(error), MAX_MESSAGE_LENGTH, placeholder=" ...")
    if isinstance(error, LookupError) or not message:
        return f"{type(error).__name__} {message}".strip()
    return message


def _build_hub_error(
    error: BaseException, model_name: str, repository: str, revision: str | None
) -> VoirdireError:
    # huggingface_hub wraps most failures in a generic "not in the local cache" exception.
    causes = _list_causes(error)
    if isinstance(error, CheckpointError):
        return BadInput(f"Cannot load {model_name}: {error}")
    if any(isinstance(cause, hub_errors.HFValidationError) for cause in causes):
        return BadInput(f"{model_name} is neither a folder nor a Hugging Face id.")
    if any(isinstance(cause, hub_errors.RevisionNotFoundError) for cause in causes):
        return BadInput(f"{repository} has no revision {revision}.")
    if any(isinstance(cause, hub_errors.GatedRepoError) for cause in causes):
        return BadInput(
            f"{model_name} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    statuses = {getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes}
    if statuses & {401, 403, 404}:
        return BadInput(
            f"{model_name} is not a folder, and Hugging Face has no such model or denies "
            "access to it. Check the name; for a private model, `hf auth login`."
        )
    return VoirdireError(
        f"Cannot download {model_name} from Hugging Face: "
        f"{summarize_error(causes[-1]).rstrip('.')}. Check the network and the free disk space."
    )


def _list_causes(error: BaseException) -> list[BaseException]:
    """`error`, then each explicit cause, ending with the root cause."""
    causes = [error]
    while (cause := causes[-1].__cause__) is not None and cause not in causes:
        causes.append(cause)
    return causes
