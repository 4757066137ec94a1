"""Download the header of a GGUF file, which holds its configuration and tokenizer."""

import struct
from collections.abc import Callable
from typing import Any

lazy import huggingface_hub
lazy from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from voirdire.engine.models.local.errors import CheckpointError

MIN_RANGE_BYTES = 2**14
# Vocabularies take about 10 MB. A longer header means that a length field is corrupt.
MAX_HEADER_BYTES = 2**28
STRING_TYPE, ARRAY_TYPE = 8, 9
SCALAR_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}

# Takes a start and an exclusive end offset. Returns fewer bytes only at the end of the file.
RangeReader = Callable[[int, int], bytes]


def download_range(url: str, start: int, end: int) -> bytes:
    """Bytes `start` to `end`, exclusive. If the server ignores Range, reading stops at `end`."""
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
    timeout = huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
    with huggingface_hub.get_session().stream(
        "GET", url, headers=headers, timeout=timeout, follow_redirects=True
    ) as response:
        if response.status_code == 416:  # `start` is past the end of the file
            return b""
        huggingface_hub.hf_raise_for_status(response)
        offset, content = start if response.status_code == 206 else 0, bytearray()
        for chunk in response.iter_bytes():
            content += chunk
            if offset + len(content) >= end:
                break
    return bytes(content[start - offset : end - offset])


def extract_header(read_range: RangeReader) -> bytes:
    """A valid GGUF file with the source's metadata and tensor names, and with empty tensors.

    Raises CheckpointError if the source is not a GGUF file of version 2 or 3.
    """
    parser = _HeaderParser(read_range)
    if parser.read_field("4s") != b"GGUF" or parser.read_field("I") not in (2, 3):
        raise CheckpointError("it is not a little-endian GGUF file of version 2 or 3.")
    tensor_count, metadata_count = parser.read_field("Q"), parser.read_field("Q")
    for _ in range(metadata_count):
        parser.skip_value(STRING_TYPE)
        parser.skip_value(parser.read_field("I"))
    for _ in range(tensor_count):
        parser.skip_value(STRING_TYPE)
        parser.clear_bytes(8 * parser.read_field("I"))  # shape
        parser.skip_bytes(4)  # data type
        parser.clear_bytes(8)  # data offset
    return bytes(parser.buffer[: parser.position])


class _HeaderParser:
    """A cursor over a prefix of the file, which grows by half whenever it is exhausted."""

    def __init__(self, read_range: RangeReader) -> None:
        self._read_range, self.buffer, self.position = read_range, bytearray(), 0

    def skip_bytes(self, byte_count: int) -> None:
        self.position += byte_count
        if self.position > MAX_HEADER_BYTES:
            raise CheckpointError(f"its GGUF header exceeds {MAX_HEADER_BYTES:,} bytes.")
        if self.position > (length := len(self.buffer)):
            end = max(self.position, length + max(length // 2, MIN_RANGE_BYTES))
            self.buffer += self._read_range(length, end)
            if self.position > len(self.buffer):
                raise CheckpointError("its GGUF header is truncated.")

    def clear_bytes(self, byte_count: int) -> None:
        self.skip_bytes(byte_count)
        self.buffer[self.position - byte_count : self.position] = bytes(byte_count)

    def read_field(self, struct_format: str) -> Any:
        start = self.position
        self.skip_bytes(struct.calcsize(f"<{struct_format}"))
        return struct.unpack_from(f"<{struct_format}", self.buffer, start)[0]

    def skip_value(self, value_type: int, count: int = 1) -> None:
        if value_type in SCALAR_SIZES:
            self.skip_bytes(count * SCALAR_SIZES[value_type])
        elif value_type == STRING_TYPE:
            for _ in range(count):
                self.skip_bytes(self.read_field("Q"))
        elif value_type == ARRAY_TYPE:
            for _ in range(count):
                self.skip_value(self.read_field("I"), self.read_field("Q"))
        else:
            raise CheckpointError(f"its GGUF header has an unknown value type, {value_type}.")
