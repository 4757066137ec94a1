"""The catalogue's tokenizers: files on this machine, records, and files to fetch if none fits."""

import re
from collections.abc import Iterator
from functools import cache

lazy from huggingface_hub import hf_hub_download, try_to_load_from_cache
lazy from huggingface_hub.errors import HfHubHTTPError
lazy from tokenizers import Tokenizer

from voirdire.engine.core.events import Progress, ProgressCallback
from voirdire.engine.models.catalogue.entries import CatalogueEntry, list_catalogue_entries
from voirdire.engine.models.tokenizers.signatures import TokenizerAdapter, load_signatures

TOKENIZER_FILENAME = "tokenizer.json"
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.gguf)")


class TokenizerRegistry:
    def __init__(self, report: ProgressCallback) -> None:
        self._report, self._attempted_names = report, set[str]()
        self.signatures = load_signatures()
        self._paths: dict[str, str] = {}
        self._entries_by_tokenizer: dict[str, list[CatalogueEntry]] = {}
        for known in sorted(list_catalogue_entries(), key=lambda known: known.family.is_gated):
            if HUB_ID.fullmatch(known.id):
                self._entries_by_tokenizer.setdefault(known.family.tokenizer, []).append(known)

    def iter_cached_tokenizers(
        self, first: set[str | None]
    ) -> Iterator[tuple[str, TokenizerAdapter]]:
        """Each one on this machine, with its name. Those named in `first` come first."""
        for name in sorted(self._entries_by_tokenizer, key=lambda name: name not in first):
            if path := self._find_cached_path(name):
                yield name, _load_tokenizer(path)

    def download_tokenizers(self) -> Iterator[tuple[str, TokenizerAdapter]]:
        """Each of the others that the Hub will give."""
        for name, (model, *_) in self._entries_by_tokenizer.items():
            if (
                name in self._attempted_names
                or name in self.signatures
                or self._find_cached_path(name)
            ):
                continue
            self._attempted_names.add(name)
            self._report(
                Progress(
                    "Fetching the catalogue's tokenizers",
                    len(self._attempted_names),
                    len(self._entries_by_tokenizer),
                )
            )
            try:
                self._paths[name] = hf_hub_download(model.id, TOKENIZER_FILENAME)
            except Exception as error:
                # Only a refusal of this one file leaves hope for the others.
                if not any(isinstance(e, HfHubHTTPError) for e in (error, error.__cause__)):
                    self._attempted_names.update(self._entries_by_tokenizer)
            else:
                yield name, _load_tokenizer(self._paths[name])

    def _find_cached_path(self, name: str) -> str:
        if name not in self._paths:
            paths = (
                try_to_load_from_cache(known.id, TOKENIZER_FILENAME)
                for known in self._entries_by_tokenizer[name]
            )
            self._paths[name] = next((path for path in paths if isinstance(path, str)), "")
        return self._paths[name]


@cache
def _load_tokenizer(path: str) -> TokenizerAdapter:
    tokenizer = Tokenizer.from_file(path)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return TokenizerAdapter.from_tokenizer(tokenizer)
