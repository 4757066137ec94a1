"""Parse `[[DIALECT:]NAME@]URL`, and take the secrets out of its address."""

import hashlib
import os
import re
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.redaction import REDACTED, is_likely_random, is_likely_secret
from voirdire.engine.core.registry import DIALECTS

# In place of a dialect: ask the server what it is.
AUTO_DIALECT = "auto"
PUBLIC_PARAMETERS = ("api-version", "model", "version")
# The path segments that precede a key, those that precede a model's name, and one that is public
# although it starts as Hugging Face's tokens do.
KEY_SEGMENT = re.compile(r"((api|access)[-_]?)?(key|token|secret)s?", re.IGNORECASE)
MODEL_SEGMENTS = ("deployments", "models")
PUBLIC_SEGMENTS = ("hf-inference",)
MIN_NAMED_KEY_LENGTH = 8


class Endpoint(NamedTuple):
    dialect: str
    model_name: str
    url: str

    @property
    def origin(self) -> str:
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}".lower()

    @property
    def server_url(self) -> str:
        """What a grant is for. One host can serve many owners, each under a path."""
        return self.origin + urlsplit(self.url).path.rstrip("/").removesuffix("/v1")

    def redact_key(self, variable: str) -> Endpoint:
        """Some servers take the key as a part of the path."""
        key, parts = os.environ.get(variable, "").strip(), urlsplit(self.url)
        path = parts.path.replace(key, REDACTED) if key else parts.path
        return self._replace_path(path)

    def list_path_secrets(self) -> list[str]:
        """Return each form in which a reply could repeat a key in the path."""
        segments = self._find_secret_segments()
        values = (segment.partition("=")[2] for segment in segments)
        return [*(secret, unquote(secret)) for secret in (*segments, *values) if secret]

    def redact_path_secrets(self) -> Endpoint:
        """Replace each path segment that looks like a key with REDACTED and a digest.

        Such a segment may instead identify a tenant. The digest keeps two tenants distinct, so
        that a permission for one does not extend to the other.
        """
        secrets = self._find_secret_segments()
        segments = (
            REDACTED + _hash_segment(segment, self.origin) if segment in secrets else segment
            for segment in urlsplit(self.url).path.split("/")
        )
        return self._replace_path("/".join(segments))

    def _find_secret_segments(self) -> list[str]:
        """A part of the model's name is no secret, since the name is stored."""
        segments = urlsplit(self.url).path.split("/")
        public = (*PUBLIC_SEGMENTS, *self.model_name.split("/"))
        return [
            segment
            for previous, segment in zip(["", *segments], segments, strict=False)
            if REDACTED not in segment and unquote(segment) not in public
            if _is_secret_segment(unquote(segment), previous)
        ]

    def _replace_path(self, path: str) -> Endpoint:
        parts = urlsplit(self.url)
        return self._replace(url=self.url.replace(parts.netloc + parts.path, parts.netloc + path))


def _is_secret_segment(segment: str, previous_segment: str) -> bool:
    if previous_segment in MODEL_SEGMENTS:
        return False
    name, has_value, _ = segment.rpartition(";")[2].partition("=")
    is_named_key = KEY_SEGMENT.fullmatch(previous_segment) and len(segment) >= MIN_NAMED_KEY_LENGTH
    return (
        bool(is_named_key)
        or is_likely_secret(name if has_value else "", segment.replace("_", "-"))
        or is_likely_random(segment)
    )


@cache
def _hash_segment(segment: str, origin: str) -> str:
    """scrypt makes it slow to test guesses of a weak key against an exported digest."""
    secret, salt = (text.encode(errors="replace") for text in (segment, origin))
    return hashlib.scrypt(secret, salt=salt, n=2**14, r=8, p=1, dklen=8).hex()


def parse_endpoint(model: str) -> Endpoint | None:
    """The endpoint that `model` names, or None for a Hub id or a folder."""
    if "://" not in model:
        return None
    # No message here repeats the address, which may hold a secret.
    found = re.fullmatch(
        r"(?:(?!https?://)(?:([\w-]+):)?(.*?)@)?(https?://\S+)", model.strip(), re.IGNORECASE
    )
    if not found:
        raise BadInput(
            "Write an endpoint as its address, such as http://127.0.0.1:8080, or as NAME@URL or "
            "DIALECT:NAME@URL."
        )
    address = Endpoint((found[1] or AUTO_DIALECT).lower(), found[2] or "", found[3])
    if (
        address.dialect not in (AUTO_DIALECT, *DIALECTS.built_in)
        and address.dialect not in DIALECTS
    ):
        raise BadInput(
            f"Unknown dialect {address.dialect}. "
            f"Use one of: {', '.join([AUTO_DIALECT, *DIALECTS])}. "
            f"Before a model's name that holds a colon, write {AUTO_DIALECT}:"
        )
    try:
        parts = urlsplit(address.url)
        valid = parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise BadInput(
            f"The address of {address.dialect}:{address.model_name} has a bad host or port."
        )
    return address


def redact_url(url: str) -> tuple[str, list[str]]:
    """The address without its credentials and parameter values, and the secrets among them.

    Any value is kept from the screen, but an ordinary word is no secret where it stands alone.
    """
    parts = urlsplit(url)
    found = []
    credentials, _, host = parts.netloc.rpartition("@")
    if credentials:
        found.append(parts.password or parts.username or "")
        url = url.replace(parts.netloc, f"{REDACTED}@{host}", 1)
    parameters = []
    for parameter in filter(None, parts.query.split("&")):
        name, equals, value = parameter.partition("=")
        if name not in PUBLIC_PARAMETERS:
            found += [parameter] * bool(equals)
            found += [value if equals else name] * is_likely_secret(name, unquote(value or name))
            parameter = f"{name}={REDACTED}" if equals else REDACTED
        parameters.append(parameter)
    url = url.replace(f"?{parts.query}", f"?{'&'.join(parameters)}", 1) if parts.query else url
    return url, [form for secret in found if secret for form in (secret, unquote(secret))]
