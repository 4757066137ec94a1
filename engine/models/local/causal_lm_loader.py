"""A model that writes text, as far as it can be known without its weights."""

import re
from functools import cached_property
from typing import Any

lazy import transformers

from voirdire.engine.core.errors import BadInput
from voirdire.engine.core.sanitization import replace_surrogates
from voirdire.engine.models.local.loader import ModelLoader
from voirdire.engine.models.local.stop_tokens import find_stop_token_ids
from voirdire.engine.records import Query

LANGUAGE_MODEL_ARCHITECTURE = re.compile(r"MaskedLM|CausalLM|LMHead")
NON_GENERATIVE_ARCHITECTURE = re.compile(r"Classification|QuestionAnswering|MultipleChoice")


class CausalLMLoader(ModelLoader):
    @cached_property
    def config(self) -> Any:
        config = self._load_config()
        if config.is_encoder_decoder:
            raise BadInput(f"{self.name} is an encoder-decoder, and only decoders can be run here.")
        if hasattr(config, "is_decoder"):
            config.is_decoder = True  # an encoder can only write when it is made causal
        if getattr(config, "activation_function", "") == "gelu_new":
            config.activation_function = "gelu_pytorch_tanh"  # the same function, in one kernel
        return config

    @property
    def is_bare_encoder(self) -> bool:
        """An encoder that was saved without a language-model head gets a seeded random one."""
        is_encoder = type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        return is_encoder and not LANGUAGE_MODEL_ARCHITECTURE.search(self.architecture)

    def validate(self) -> None:
        super().validate()
        if NON_GENERATIVE_ARCHITECTURE.search(self.architecture) and not self.is_bare_encoder:
            raise BadInput(
                f"{self.name} has a {self.architecture} head, so it cannot generate text. "
                "Give a causal language model."
            )

    def get_stop_token_ids(self, network: Any) -> list[int]:
        generation_configs, directory = (
            [network.generation_config],
            self.checkpoint.ensure_metadata(),
        )
        with self.wrap_load_errors("generation settings"):
            if self.adapter and (directory / "generation_config.json").exists():
                generation_configs.append(transformers.GenerationConfig.from_pretrained(directory))
            return find_stop_token_ids(self.tokenizer, self.config, *generation_configs)

    @cached_property
    def parameter_count(self) -> int:
        return self.count_parameters(self.decoder_class)

    @cached_property
    def token_texts(self) -> list[str]:
        """Each token as it reads in mid-text. A special token, or part of a character, is empty."""
        anchor, tokenizer = self.tokenize("a")[0], self.tokenizer
        start, *texts = self._decode_batch([anchor, *([*anchor, i] for i in range(len(tokenizer)))])
        return ["" if "\ufffd" in text else text[len(start) :] for text in texts]

    def tokenize(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Token ids and their character spans, without the closing tokens that encoders add."""
        encoded = self.tokenizer(
            replace_surrogates(text),
            return_offsets_mapping=True,
            return_special_tokens_mask=True,
            verbose=False,
        )
        length = len(encoded.input_ids)
        while length > 1 and encoded.special_tokens_mask[length - 1]:
            length -= 1
        return encoded.input_ids[:length], encoded.get("offset_mapping", [])[:length]

    def encode_prompt(self, query: Query) -> list[int]:
        """A message goes through the model's chat template, if it has one."""
        if query.mode != "chat" or not self.tokenizer.chat_template:
            return self.tokenize(query.text)[0] or self.tokenize("a")[0]
        turns = (*query.context, ("user", query.prompt))
        messages = [{"role": role, "content": replace_surrogates(text)} for role, text in turns]
        with self.wrap_load_errors():
            encoded = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, enable_thinking=False
            )
        return list(encoded["input_ids"])

    def decode_continuation(self, prompt: list[int], new: list[int]) -> str:
        """Decode in context, since some tokenizers drop a text's first space."""
        before, after = self._decode_batch([prompt, prompt + new])
        return after[len(before) :]

    def _decode_batch(self, rows: list[list[int]]) -> list[str]:
        if self.tokenizer.is_fast:  # much quicker over a whole vocabulary
            return list(self.tokenizer.backend_tokenizer.decode_batch(rows))
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return list(self.tokenizer.batch_decode(rows, **options))
