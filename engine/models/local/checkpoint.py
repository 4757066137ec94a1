"""A local model's files: finding, downloading and fingerprinting them."""

import hashlib
import json
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

lazy import huggingface_hub as hub
lazy from huggingface_hub import hf_hub_download, try_to_load_from_cache
lazy from huggingface_hub.utils.tqdm import tqdm

from voirdire.engine.case.schema import GGUF_SUFFIX, is_local_model
from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.events import Progress, ProgressCallback
from voirdire.engine.core.filesystem import create_private_directory, write_atomically
from voirdire.engine.core.paths import get_cache_directory
from voirdire.engine.core.serialization import compute_digest
from voirdire.engine.models.cache import DiskCache
from voirdire.engine.models.local import gguf_header
from voirdire.engine.models.local.errors import translate_hub_errors, translate_load_errors

MODEL_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
WEIGHT_PATTERNS = (*MODEL_WEIGHT_PATTERNS, *ADAPTER_WEIGHT_FILES)
ADAPTER_CONFIG = "adapter_config.json"
CONFIG_FILES = ("config.json", ADAPTER_CONFIG)
METADATA_PATTERNS = (
    "*.json",
    "merges.txt",
    "vocab.txt",
    "*.model",
    "*.tiktoken",
    "*.jinja",
    "*.py",
)
MODEL_CARD = "README.md"
# Unsloth writes its own name as the `revision` of an adapter's base. No such branch exists.
DEFAULT_REVISIONS = (None, "", "main", "unsloth")


class Checkpoint:
    """`model` is a folder, a GGUF file, or OWNER/NAME[/SUBFOLDER][/FILE.gguf][@REVISION]."""

    def __init__(self, model: str) -> None:
        self.model, self._is_local = model, is_local_model(Path(model))
        name, _, revision = (model, "", "") if self._is_local else model.partition("@")
        path = Path(name) if self._is_local else PurePosixPath(name)
        self.gguf_filename = (
            path.name if path.suffix.lower() == GGUF_SUFFIX and not Path(name).is_dir() else ""
        )
        self._local_directory = Path(path.parent if self.gguf_filename else path)
        parts = (str(PurePosixPath(path).parent) if self.gguf_filename else name).split("/")
        self._repository, self._revision = "/".join(parts[:2]), revision or None
        self._subfolder = "".join(f"{part}/" for part in parts[2:] if part)
        self._download: Future[None] | None = None
        self._download_sizes: dict[str, int] | None = None
        self._received_bytes, self._listed_commit = 0, ""

    def find_local_directory(self) -> Path | None:
        """The folder, if everything is on this machine."""
        folder = self._local_directory if self._is_local else self._find_cached_snapshot()
        return folder if folder and (self._is_local or self._list_weights_in(folder)) else None

    def fetch_download_size(self) -> int:
        return 0 if self.find_local_directory() else sum(self._fetch_file_sizes().values())

    def ensure_metadata(self) -> Path:
        """A folder with the configuration and the tokenizer, though perhaps no weights yet."""
        if folder := self.find_local_directory():
            if not (self.gguf_filename or any((folder / name).exists() for name in CONFIG_FILES)):
                advice = self._format_gguf_hint([path.name for path in folder.iterdir()])
                raise BadInput(
                    f"{self.model} is not a model folder: it has no config.json.{advice}"
                )
            return folder
        return self.download_metadata()

    def download_metadata(self) -> Path:
        """Like `ensure_metadata`, but also fetch the small files that the Hub cache lacks."""
        if self._is_local:
            return self._local_directory
        if self.gguf_filename:
            return self._download_gguf_header()
        return self._download_files(
            [name for name in self._fetch_file_sizes() if not _is_weight_file(name)]
        )

    def has_adapter(self) -> bool:
        """Whether it has an adapter, alone or beside the weights of the adapter's base."""
        if self.gguf_filename:
            return False
        directory = self.ensure_metadata()
        if (directory / ADAPTER_CONFIG).exists():
            return True
        if any((directory / name).exists() for name in ADAPTER_WEIGHT_FILES):
            raise BadInput(f"{self.model} has an adapter's weights but no {ADAPTER_CONFIG}.")
        return False

    def read_adapter_base(self) -> str:
        """If it is only an adapter, the model that it is for."""
        if not self.has_adapter():
            return ""
        folder = self.ensure_metadata()
        names = (
            [path.name for path in folder.iterdir()]
            if self.find_local_directory()
            else self._fetch_file_sizes()
        )
        if _filter_names(list(names), *MODEL_WEIGHT_PATTERNS):
            return ""
        with translate_load_errors(self.model, ADAPTER_CONFIG):
            settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
            base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
        if not base:
            raise BadInput(f"{self.model} is an adapter, and its {ADAPTER_CONFIG} names no base.")
        is_pinned = revision not in DEFAULT_REVISIONS and not is_local_model(Path(str(base)))
        return f"{base}@{revision}" if is_pinned else str(base)

    def list_weight_files(self) -> list[Path]:
        """The files that hold its weights, once `ensure_weights` has downloaded them."""
        return self._list_weights_in(self.ensure_metadata())

    def start_download(self) -> Future[None]:
        """Fetch the weights on a thread that cannot hold up an exit."""
        if self._download is None or (self._download.done() and self._download.exception()):
            self._download = Future()
            threading.Thread(target=self._run_download, args=[self._download], daemon=True).start()
        return self._download

    def ensure_weights(self, report: ProgressCallback, name: str) -> Path:
        if not self.find_local_directory():
            total = self.fetch_download_size() // 10**6
            download = self.start_download()
            while wait([download], timeout=0.2).not_done:
                report(Progress(f"Downloading {name} (MB)", self._received_bytes // 10**6, total))
            download.result()
        folder = self.ensure_metadata()
        if not self._list_weights_in(folder):
            raise BadInput(f"{self.model} has no complete safetensors or PyTorch weights.")
        return folder

    def compute_hashes(self) -> tuple[str, str]:
        """A hash of the weights alone, and one of everything that shapes the model's text."""
        folder = self.ensure_metadata()
        with ThreadPoolExecutor() as pool:
            weights = compute_digest(list(pool.map(_hash_file, self.list_weight_files())))
        names = (
            [] if self.gguf_filename else sorted(p.name for p in folder.iterdir() if p.is_file())
        )
        others = _filter_names(names, *METADATA_PATTERNS, "adapter_model.*")
        return weights, compute_digest(weights, [_hash_file(folder / name) for name in others])

    def get_commit_hash(self) -> str:
        """Its commit on the Hub, if it came from there."""
        folder = self.ensure_metadata()
        return next((f.name for f in (folder, *folder.parents) if f.parent.name == "snapshots"), "")

    def _run_download(self, download: Future[None]) -> None:
        try:
            if not self.find_local_directory():
                # The weights come last, so that their presence means the download finished.
                self._download_files(sorted(self._fetch_file_sizes(), key=_is_weight_file))
            download.set_result(None)
        except Exception as error:
            download.set_exception(error)

    def _find_cached_snapshot(self) -> Path | None:
        with self._wrap_hub_errors():
            configs = [
                try_to_load_from_cache(
                    self._repository, self._subfolder + name, revision=self._revision
                )
                for name in ((self.gguf_filename,) if self.gguf_filename else CONFIG_FILES)
            ]
        return next((Path(config).parent for config in configs if isinstance(config, str)), None)

    def _fetch_file_sizes(self) -> dict[str, int]:
        """The size of each file to download."""
        if self._download_sizes is None:
            with self._wrap_hub_errors():
                paths = hub.list_repo_files(self._repository, revision=self._revision)
                inside = (
                    p.removeprefix(self._subfolder) for p in paths if self._is_in_subfolder(p)
                )
                files = hub.snapshot_download(
                    self._repository,
                    revision=self._revision,
                    allow_patterns=[
                        self._subfolder + name for name in self._select_required_files(list(inside))
                    ],
                    dry_run=True,
                )
                self._listed_commit = files[0].commit_hash
                self._download_sizes = {
                    PurePosixPath(f.filename).name: (f.file_size or 0) * f.will_download
                    for f in files
                }
        return self._download_sizes

    def _is_in_subfolder(self, path: str) -> bool:
        return path == self._subfolder + PurePosixPath(path).name

    def _select_required_files(self, names: list[str]) -> list[str]:
        if self.gguf_filename in names:
            return [self.gguf_filename]
        weights = next(filter(None, (_filter_names(names, form) for form in WEIGHT_PATTERNS)), [])
        if self.gguf_filename or not (weights and _filter_names(names, *CONFIG_FILES)):
            advice = self._format_gguf_hint(names)
            raise BadInput(f"{self.model} has no weights that transformers can load.{advice}")
        adapter_weights = [name for name in ADAPTER_WEIGHT_FILES if name in names][:1]
        return weights + adapter_weights + _filter_names(names, *METADATA_PATTERNS, MODEL_CARD)

    def _format_gguf_hint(self, names: list[str]) -> str:
        files = ", ".join(sorted(_filter_names(names, f"*{GGUF_SUFFIX}"))[:8])
        return f" Name one of its GGUF files after a slash: {files}." if files else ""

    def _list_weights_in(self, folder: Path) -> list[Path]:
        with translate_load_errors(self.model, "shard index"):
            return (
                [folder / self.gguf_filename] if self.gguf_filename else _find_weight_files(folder)
            )

    def _download_gguf_header(self) -> Path:
        """A directory with a copy of the GGUF file that has its metadata and empty tensors."""
        self._fetch_file_sizes()
        filename, commit = self._subfolder + self.gguf_filename, self._listed_commit
        directory = (
            get_cache_directory() / f"gguf-{compute_digest(self._repository, commit, filename)}"
        )
        if not (directory / self.gguf_filename).exists():
            with self._wrap_hub_errors():
                url = hub.hf_hub_url(self._repository, filename, revision=commit)
                header = gguf_header.extract_header(partial(gguf_header.download_range, url))
                create_private_directory(directory.parent)
                write_atomically(directory / self.gguf_filename, header)
        return directory

    def _download_files(self, names: list[str]) -> Path:
        checkpoint = self

        class ByteCounter(tqdm):
            def update(self, n: Any = 1) -> None:
                checkpoint._received_bytes += int(n or 0)

        with self._wrap_hub_errors():
            for name in names:
                path = hf_hub_download(
                    self._repository,
                    self._subfolder + name,
                    revision=self._revision,
                    tqdm_class=ByteCounter,
                )
            return Path(path).parent

    def _wrap_hub_errors(self) -> AbstractContextManager[None]:
        return translate_hub_errors(self.model, self._repository, self._revision)


def _hash_file(path: Path) -> str:
    # The change time is in the key because, unlike the modification time, no copy can keep it.
    stat = path.stat()
    key = compute_digest(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    stored = DiskCache[str](str, "file hashes")
    if key not in stored.values:
        with path.open("rb") as file:
            stored.add_values({key: hashlib.file_digest(file, "sha256").hexdigest()})
    return stored.values[key]


def _find_weight_files(folder: Path) -> list[Path]:
    """The weights in the form that transformers prefers; empty if a shard is missing."""
    for single in ("model.safetensors", "pytorch_model.bin", *ADAPTER_WEIGHT_FILES):
        if (folder / single).exists():
            return [folder / single]
        if (index := folder / f"{single}.index.json").exists():
            names = set(json.loads(index.read_text())["weight_map"].values())
            shards = [folder / name for name in sorted(names)]
            if all(shard.exists() for shard in shards):
                return shards
    return []


def _filter_names(names: list[str], *patterns: str) -> list[str]:
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]


def _is_weight_file(name: str) -> bool:
    return bool(_filter_names([name], *WEIGHT_PATTERNS))
