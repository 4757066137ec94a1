"""Listing and downloading checkpoints, against a mock of the Hugging Face Hub."""

import hashlib
import shutil
from pathlib import Path

import httpx2
import huggingface_hub
import model_builders
import pytest
from case_builders import open_model
from checkpoint_helpers import assert_loads_as, assert_refused, score_text, write_gguf
from huggingface_hub.utils import _http

from voirdire.engine.core.errors import BadInput, VoirdireError

COMMIT, MODEL = "c" * 40, "owner/name"


class MockHub:
    """Serves the files in `directory` as MODEL. `intercept` may answer a request or raise."""

    def __init__(self, directory):
        self.directory, self.sent_byte_count, self.supports_ranges = directory, 0, True
        self.intercept = lambda request: None

    def handle_request(self, request):
        if response := self.intercept(request):
            return response
        files = {path.name: path.read_bytes() for path in self.directory.iterdir()}
        if "/tree/" in request.url.path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": compute_etag(data)}
                for name, data in files.items()
            ]
            return httpx2.Response(200, json=entries)
        if request.url.path.startswith("/api/"):
            return httpx2.Response(200, json={"id": MODEL, "sha": COMMIT})
        content, status = files[request.url.path.rpartition("/")[2]], 200
        headers = {"X-Repo-Commit": COMMIT, "ETag": compute_etag(content)}
        if self.supports_ranges and "Range" in request.headers:
            start, end = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
            content, status = content[start : end + 1], 206
        headers["Content-Length"] = str(len(content))
        body = self.iter_chunks(content if request.method == "GET" else b"")
        return httpx2.Response(status, headers=headers, content=body)

    def iter_chunks(self, content):
        for start in range(0, len(content), 1024):
            self.sent_byte_count += len(chunk := content[start : start + 1024])
            yield chunk


class RustPanic(BaseException):
    """Like pyo3's PanicException, it is not an Exception."""


def compute_etag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (directory := tmp_path / "repository").mkdir()
    mock = MockHub(directory)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    transport = httpx2.MockTransport(mock.handle_request)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=transport))
    yield mock
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_check_downloads_only_the_header_of_a_gguf_file(hub, cli, tmp_path, supports_ranges):
    model = model_builders.build_decoder(tmp_path / "original", "qwen2")
    size = write_gguf(hub.directory / "a.gguf", model).stat().st_size
    hub.supports_ranges, name = supports_ranges, f"{MODEL}/a.gguf"
    result = cli("check", "--base", name, "--suspect", name, "--methods", "bleu", "--json")
    assert result.json["cost"]["download_bytes"] == size
    assert hub.sent_byte_count < size / 4
    assert not open_model(name).checkpoint.find_local_directory()
    assert_loads_as(name, model)
    identity, local = (
        open_model(m).resolve_identity() for m in (name, str(hub.directory / "a.gguf"))
    )
    assert (identity.content_hash, identity.revision) == (local.content_hash, COMMIT)


def test_file_that_is_not_gguf_is_refused(hub):
    (hub.directory / "a.gguf").write_text("<html>Not a model</html>")
    assert_refused(f"{MODEL}/a.gguf", "not a little-endian GGUF file")


def test_tokenizer_missing_from_the_cache_is_downloaded(hub):
    model = model_builders.build_decoder(hub.directory)
    for filename in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(MODEL, filename)
    assert_loads_as(MODEL, model)


@pytest.mark.parametrize("path", ["/tree/", "/config.json", "/model.safetensors"])
@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (OverflowError("timeout is too large"), "timeout is too large"),
        (KeyError("sha"), "KeyError 'sha'"),
        (RustPanic("worker panicked"), "worker panicked"),
        (httpx2.ConnectError("no route to host"), "no route to host"),
        ((403, "GatedRepo"), "is gated"),
        ((401, "GatedRepo"), "is gated"),
        ((404, "RepoNotFound"), "no such model"),
        ((503, ""), "503"),
    ],
)
def test_hub_failure_names_the_model_and_cause(hub, tiny_models, path, failure, cause):
    def fail_request(request):
        is_listing_weights = path.endswith("safetensors") and request.method == "HEAD"
        if path not in request.url.path or is_listing_weights:
            return None
        if isinstance(failure, BaseException):
            raise failure
        return httpx2.Response(failure[0], headers={"X-Error-Code": failure[1]})

    shutil.copytree(tiny_models[0], hub.directory, dirs_exist_ok=True)
    hub.intercept = fail_request
    with pytest.raises(VoirdireError, match=f"{MODEL}.*{cause}"):
        score_text(MODEL)


def test_corrupt_shard_index_is_refused(hub, tiny_models):
    shutil.copy(Path(tiny_models[0]) / "config.json", hub.directory)
    (hub.directory / "model.safetensors.index.json").write_text("{}")
    (hub.directory / "model-00001-of-00001.safetensors").write_text("")
    with pytest.raises(BadInput, match=f"shard index of {MODEL}.*weight_map"):
        score_text(MODEL)
