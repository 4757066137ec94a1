"""The one loader: any Hugging Face model's configuration, tokenizer and weights."""

import io
import sys
from collections.abc import Collection
from contextlib import AbstractContextManager, redirect_stderr
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

lazy import accelerate
lazy import torch
lazy import transformers
lazy from transformers.modeling_utils import load_state_dict
lazy from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from voirdire.engine.core.events import Progress, ProgressCallback
from voirdire.engine.core.filesystem import create_private_directory
from voirdire.engine.core.paths import get_cache_directory
from voirdire.engine.core.serialization import compute_digest
from voirdire.engine.models.local import gguf_tensors, quantization, tokenizer_files, weight_keys
from voirdire.engine.models.local.adapter import Adapter
from voirdire.engine.models.local.checkpoint import ADAPTER_CONFIG, Checkpoint
from voirdire.engine.models.local.errors import CheckpointError, translate_load_errors
from voirdire.engine.models.local.model_cache import ModelCache, fits_in_main_memory

# Part of the key of every cached output. Increment it when the same files load differently.
LOADER_VERSION = 1
MAX_WINDOW_TOKENS = 4096
# For an architecture that states no limit.
DEFAULT_CONTEXT_LENGTH = 4096
# A part of an architecture's name, and the kind of model that it shows.
HEAD_TYPES = {
    "SequenceClassification": "SequenceClassification",
    **dict.fromkeys(("MaskedLM", "PreTraining"), "MaskedLM"),
    **dict.fromkeys(("CausalLM", "LMHead"), "CausalLM"),
}
CAUSAL_LM_AUTO_CLASS, IMAGE_TEXT_AUTO_CLASS = "AutoModelForCausalLM", "AutoModelForImageTextToText"
# transformers applies an adapter that it finds beside the weights, and then reports only the
# adapter's keys. It has no option to skip that, so it is told to look in another directory.
SKIP_ADAPTER = {"subfolder": "no-adapter"}


class ModelLoader:
    """A `trusted` model may run the code that comes with it."""

    def __init__(
        self,
        model: str,
        memory: ModelCache,
        report: ProgressCallback,
        name: str = "",
        trusted: bool = False,
    ) -> None:
        self.name, self.checkpoint, self.model_cache = name or model, Checkpoint(model), memory
        self._report, self._is_trusted, self._is_validated = report, trusted, False

    @cached_property
    def base_checkpoint(self) -> Checkpoint:
        """The checkpoint that has the network: its own or, for an adapter, its base's."""
        with self.wrap_load_errors("adapter"):
            if not (base_name := self.checkpoint.read_adapter_base()):
                return self.checkpoint
            if (base := Checkpoint(base_name)).has_adapter():
                raise CheckpointError(
                    f"its base, {base_name}, has an adapter too. Merge that first."
                )
        return base

    @cached_property
    def adapter(self) -> Adapter | None:
        with self.wrap_load_errors(ADAPTER_CONFIG):
            return (
                Adapter(self.checkpoint.ensure_metadata())
                if self.checkpoint.has_adapter()
                else None
            )

    def fetch_download_size(self) -> int:
        return sum(part.fetch_download_size() for part in {self.checkpoint, self.base_checkpoint})

    def validate(self) -> None:
        """Raise BadInput for each defect that shows without the weights."""
        if self._is_validated:
            return
        with self.wrap_load_errors():
            quantization.validate_quantization(self.config)
            tokenizer = self.tokenizer
            if self.adapter:  # the size of its embeddings shows only in its weights
                with self.wrap_load_errors(ADAPTER_CONFIG):
                    self.adapter.validate()
            else:
                tokenizer_files.validate_vocabulary_size(tokenizer, self.vocabulary_size)
        self._is_validated = True

    def ensure_weights(self) -> Path:
        """Where its files are, once they are validated and downloaded."""
        self.validate()
        self.base_checkpoint.ensure_weights(self._report, self.name)
        return self.checkpoint.ensure_weights(self._report, self.name)

    @cached_property
    def hashes(self) -> tuple[str, str]:
        """Of the weights alone, and of everything that shapes its text."""
        self.ensure_weights()
        own = self.checkpoint.compute_hashes()
        if self.base_checkpoint is self.checkpoint:
            return own
        base = self.base_checkpoint.compute_hashes()
        return compute_digest(own[0], base[0]), compute_digest(own[1], base[1])

    @property
    def content_hash(self) -> str:
        return self.hashes[1]

    @property
    def cache_key(self) -> str:
        return compute_digest(self.content_hash, LOADER_VERSION)

    @cached_property
    def tokenizer(self) -> Any:
        """An adapter's own tokenizer and chat template take precedence over its base's."""
        part, options = self._tokenizer_checkpoint, {}
        directory = part.ensure_metadata()
        if not (
            part.gguf_filename
            or tokenizer_files.has_files(directory, tokenizer_files.VOCABULARY_FILES)
        ):
            directory = part.download_metadata()  # another program may have cached only weights
        if (
            part is not self.base_checkpoint
            and not (directory / tokenizer_files.TOKENIZER_CONFIG).exists()
        ):
            options["config"] = self.config
        with self.wrap_load_errors("tokenizer"):
            tokenizer = self._load_component("AutoTokenizer", part, **options)
            if not part.gguf_filename:
                tokenizer_files.validate_tokenizer_files(tokenizer, directory)
            template = self.checkpoint.ensure_metadata() / "chat_template.jinja"
            if part is not self.checkpoint and template.exists():
                tokenizer.chat_template = template.read_text("utf-8")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    @cached_property
    def config(self) -> Any:
        return self._load_config()

    @property
    def architecture(self) -> str:
        """The names of the classes that its files were saved from."""
        adapted = self.adapter.architecture if self.adapter else ""
        return adapted or " ".join(self.config.architectures or [])

    @property
    def head_type(self) -> str:
        """The head that its files have; empty for a bare encoder."""
        named = self.architecture
        writes = (
            named in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
            or self.base_checkpoint.gguf_filename
        )
        other = "CausalLM" if writes or self.decoder_class == IMAGE_TEXT_AUTO_CLASS else ""
        return next((kind for part, kind in HEAD_TYPES.items() if part in named), other)

    @property
    def decoder_class(self) -> str:
        """The auto class that makes it write. An image-text model is then given only text."""
        config, known = self.config, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        nested = config.get_text_config() is not config and not config.is_encoder_decoder
        return IMAGE_TEXT_AUTO_CLASS if nested and type(config) in known else CAUSAL_LM_AUTO_CLASS

    @property
    def is_causal(self) -> bool:
        """XLNet and XLM see the whole text at once, so a plain pass predicts no next token."""
        model_type = self.config.model_type
        return bool(self.config.causal if model_type == "xlm" else model_type != "xlnet")

    @property
    def vocabulary_size(self) -> int:
        return _get_vocabulary_size(self.config)

    @cached_property
    def context_length(self) -> int:
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", 0) or 0
        return positions if positions > 0 else DEFAULT_CONTEXT_LENGTH

    @property
    def window_length(self) -> int:
        # RoBERTa counts two positions that no token can take.
        positions = self.context_length - 2 * ("roberta" in self.config.model_type)
        return int(min(positions, self.tokenizer.model_max_length, MAX_WINDOW_TOKENS))

    def count_parameters(self, kind: str) -> int:
        """Without loading a weight."""
        return int(self._build_empty_network(kind).num_parameters())

    def load_network(
        self,
        auto_class: str,
        *,
        dtype: torch.dtype | None = None,
        require_head: bool = True,
        allow_offload: bool = False,
        label_count: int | None = None,
    ) -> Any:
        """Load the weights into `auto_class` exactly, or raise BadInput.

        Without `require_head`, a head that the files lack is drawn from the CPU's generator, with
        `label_count` outputs. `allow_offload` lets it span devices, so that it cannot be trained.
        """
        self.ensure_weights()
        self._report(Progress(f"Loading {self.name}"))
        dtype, empty_network = dtype or torch.float32, self._build_empty_network(auto_class)
        size, network_keys = (
            empty_network.num_parameters() * dtype.itemsize,
            empty_network.state_dict(),
        )

        def load_weights() -> Any:
            placement = self.model_cache.plan_placement(size if allow_offload else 0)
            if is_split := "max_memory" in placement:
                create_private_directory(get_cache_directory())
                self._offload_directory = TemporaryDirectory(dir=get_cache_directory())
                placement["offload_folder"] = self._offload_directory.name
            # Neither peft nor the GGUF loader can write to offloaded weights.
            needs_cpu = not require_head or (
                is_split and (self.adapter or self.base_checkpoint.gguf_filename)
            )
            starts_on_cpu = needs_cpu and fits_in_main_memory(size)
            options = {"dtype": dtype} | ({} if starts_on_cpu else placement)
            with self.wrap_load_errors():
                network = self._load_exactly(
                    auto_class, network_keys, require_head, label_count, options
                )
                return (_move_network(network, placement) if starts_on_cpu else network).eval()

        network = self.model_cache.load_within_budget(size, load_weights)
        row_count = _get_vocabulary_size(network.config)
        tokenizer_files.reject_unembedded_tokens(network, row_count, self.tokenizer, self.name)
        if not allow_offload and getattr(network.config, "pad_token_id", None) is None:
            network.config.pad_token_id = self.tokenizer.pad_token_id
        return network

    def wrap_load_errors(self, component: str = "") -> AbstractContextManager[None]:
        return translate_load_errors(self.name, component, self._is_trusted)

    @cached_property
    def _tokenizer_checkpoint(self) -> Checkpoint:
        directory = self.checkpoint.ensure_metadata()
        has_tokenizer = tokenizer_files.has_files(directory, tokenizer_files.TOKENIZER_FILES)
        return self.checkpoint if has_tokenizer else self.base_checkpoint

    def _load_config(self) -> Any:
        with self.wrap_load_errors():
            config = self._load_component("AutoConfig", self.base_checkpoint)
            quantization.enable_dequantization(config)
            if self.base_checkpoint.gguf_filename:
                gguf_tensors.apply_rope_scaling(
                    config,
                    self.base_checkpoint.ensure_metadata() / self.base_checkpoint.gguf_filename,
                )
        return config

    def _build_empty_network(self, auto_class: str) -> Any:
        config = self.config
        with self.wrap_load_errors(), torch.device("meta"):
            loader = getattr(transformers, auto_class)
            return loader.from_config(config, trust_remote_code=self._is_trusted)

    def _load_exactly(
        self,
        auto_class: str,
        network_keys: Collection[str],
        require_head: bool,
        label_count: int | None,
        options: dict[str, Any],
    ) -> Any:
        config, adapter = deepcopy(self.config), self.adapter
        if label_count:
            config.num_labels = label_count
        elif adapter and self.head_type == "SequenceClassification":
            adapter.configure_labels(config)
        stored_tensors = self._read_tensor_metadata()
        quantization.validate_scales(config, stored_tensors)
        network, loading_info = self._load_component(
            auto_class,
            self.base_checkpoint,
            config=config,
            key_mapping=weight_keys.build_key_mapping(stored_tensors, network_keys) or None,
            adapter_kwargs=SKIP_ADAPTER,
            weights_only=not self._is_trusted,
            ignore_mismatched_sizes=True,  # so that they are listed in `loading_info`
            output_loading_info=True,
            use_kernels=False,
            **options,
        )
        weight_keys.validate_keys(
            network, loading_info, require_head, adapter.keys if adapter else ()
        )
        if self.base_checkpoint.gguf_filename:
            gguf_tensors.load_remaining_tensors(
                network, self.base_checkpoint.list_weight_files()[0]
            )
        return self._merge_adapter(adapter, network) if adapter else network

    def _merge_adapter(self, adapter: Adapter, network: Any) -> Any:
        with self.wrap_load_errors("adapter"):
            network = adapter.merge_into(network, len(self.tokenizer))
        row_count = _get_vocabulary_size(network.config)
        if row_count > self.vocabulary_size and self._tokenizer_checkpoint is not self.checkpoint:
            raise CheckpointError("its adapter adds tokens, but has no tokenizer that names them.")
        tokenizer_files.validate_vocabulary_size(self.tokenizer, row_count)
        return network

    def _read_tensor_metadata(self) -> dict[str, torch.Tensor]:
        """The stored tensors on the meta device: their keys, shapes and types, without data."""
        tensors: dict[str, torch.Tensor] = {}
        for path in (
            [] if self.base_checkpoint.gguf_filename else self.base_checkpoint.list_weight_files()
        ):
            # safetensors is memory-mapped, and transformers' meta reader lacks the newer types.
            device = "cpu" if path.suffix == ".safetensors" else "meta"
            shard = load_state_dict(str(path), device, weights_only=not self._is_trusted)
            tensors |= {key: t.to("meta") for key, t in shard.items() if torch.is_tensor(t)}
        return tensors

    def _load_component(self, auto_class: str, part: Checkpoint, **options: Any) -> Any:
        directory = part.ensure_metadata()
        options |= {"gguf_file": part.gguf_filename} if part.gguf_filename else {}
        # The GGUF reader draws a progress bar that no setting turns off.
        with redirect_stderr(io.StringIO() if part.gguf_filename else sys.stderr):
            loader = getattr(transformers, auto_class)
            return loader.from_pretrained(directory, trust_remote_code=self._is_trusted, **options)


def _get_vocabulary_size(config: Any) -> int:
    return getattr(config.get_text_config(), "vocab_size", None) or 0


def _move_network(network: Any, placement: dict[str, Any]) -> Any:
    """Move `network` from the CPU to `placement`, which has options for `from_pretrained`."""
    if "max_memory" not in placement:
        return network.to(placement["device_map"][""])
    device_map = accelerate.infer_auto_device_map(
        network,
        placement["max_memory"],
        list(network._no_split_modules or ()),
        clean_result=False,  # dispatch_model writes no files for the cleaned map {"": "disk"}
    )
    return accelerate.dispatch_model(
        network,
        device_map,
        main_device=next(iter(placement["max_memory"])),
        offload_dir=placement["offload_folder"],
        skip_keys=network._skip_keys_device_placement,
    )
