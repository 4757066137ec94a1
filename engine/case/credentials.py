"""Part a case from its secrets, so that it can be stored and shown."""

import os
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from voirdire.engine.case.endpoint_url import parse_endpoint, redact_url
from voirdire.engine.case.schema import Case, ModelConfig
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.redaction import (
    MIN_SECRET_LENGTH,
    REDACTED,
    SecretRedactor,
    is_likely_secret,
)
from voirdire.engine.core.serialization import compute_digest, encode_json
from voirdire.engine.records import Record


class Credentials(Record, frozen=True):
    """Held in memory only. It maps each MODEL, and each `request`, as shown to its real form."""

    addresses: dict[str, str] = {}  # noqa: RUF012 (msgspec copies it)
    trust_model_code: bool = False
    requests: dict[str, dict[str, Any]] = {}  # noqa: RUF012

    def restore_secrets(self, entry: ModelConfig) -> ModelConfig:
        """The entry with its secrets back in place, under the same label."""
        model = self.addresses.get(entry.model, entry.model)
        if "://" in model and REDACTED in model:  # an older session may show more of its path
            model = self.addresses.get(redact_model_url(model), model)
        request = self.requests.get(_compute_request_key(entry), entry.request)
        if "://" in model and REDACTED in model:
            raise BadInput(
                f"The secret in {entry.model} is not stored. Give the whole MODEL with --address."
            )
        if f'"{REDACTED}"' in encode_json(request):
            raise BadInput(
                f"The secret in the request to {entry.label} is not stored. "
                "Name its case file with --secrets-from."
            )
        return replace(entry, name=entry.label, model=model, request=request)


def redact_case(case: Case) -> tuple[Case, Credentials]:
    """The case as it may be stored and shown, and what is needed to run it."""
    access = Credentials()
    shown_models = {
        entry.model: redact_model_url(entry.model, entry.key_env)
        for entry in case.entries
        if not entry.is_offline
    }

    def redact_entry(entry: ModelConfig) -> ModelConfig:
        # An entry that has no name is referred to by its address.
        entry = replace(
            entry,
            parent=shown_models.get(entry.parent, entry.parent),
            sibling_of=shown_models.get(entry.sibling_of, entry.sibling_of),
        )
        if entry.is_offline:
            return entry
        shown = replace(entry, model=redact_model_url(entry.model, entry.key_env))
        if shown != entry and access.addresses.setdefault(shown.model, entry.model) != entry.model:
            raise BadInput(f"Two endpoints are both {shown.model} once their secrets are hidden.")
        if entry.request and (secrets := list_request_secrets(entry)):
            shown = replace(shown, request=SecretRedactor(secrets)(entry.request))
            access.requests[_compute_request_key(shown)] = entry.request
        return shown

    return case.map_entries(redact_entry), access


def redact_model_url(model: str, key_env: str = "") -> str:
    if not (address := parse_endpoint(model)):
        return model
    url = address.redact_key(key_env).redact_path_secrets().url
    return model.replace(address.url, redact_url(url)[0])


def list_request_secrets(entry: ModelConfig) -> list[str]:
    """The values in a custom request that are keys, or look like them."""
    key = os.environ.get(entry.key_env, "").strip()

    def iter_secrets(name: str, value: Any) -> Iterator[str]:
        if isinstance(value, dict):
            yield from (*iter_secrets(*pair) for pair in value.items())
        elif isinstance(value, list):
            yield from (*iter_secrets(name, item) for item in value)
        elif isinstance(value, str) and len(value) >= MIN_SECRET_LENGTH:
            if "{" not in value and ((key and key in value) or is_likely_secret(name, value)):
                yield from {value, value.rpartition(" ")[2]}
            elif key and key in value:
                yield key

    return list(iter_secrets("", entry.request))


def _compute_request_key(shown: ModelConfig) -> str:
    return compute_digest(shown.label, shown.request)
