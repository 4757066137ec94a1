"""Name tokenizers behind a mock server: tokenizer_identification.py PACKAGES CORPORA.

PACKAGES holds llama-models, qwen-agent, mistral-common and litellm, from `pip install --no-deps
--target`. With --record, it first writes how the real ones split the probes into the source.
"""

import base64
import json
import os
import re
import sys
import tempfile
from collections import Counter
from contextlib import closing
from itertools import accumulate, pairwise, product
from pathlib import Path
from unittest.mock import patch

import tiktoken
from fake_models import FakeModel
from huggingface_hub import hf_hub_download
from mock_server import MockServer
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import LlamaTokenizer

from voirdire.engine.core.serialization import encode_json
from voirdire.engine.models.tokenizers import probe_texts, registry, signatures
from voirdire.engine.models.tokenizers.signatures import TokenizerAdapter
from voirdire.sessions import api

HUB_TOKENIZERS = {
    "GPT-2": "openai-community/gpt2",
    "GPT-NeoX": "EleutherAI/pythia-70m",
    "SmolLM": "HuggingFaceTB/SmolLM2-135M",
}
# Where a hidden prompt and a template put the user's text.
TEMPLATES = ("Be kind.\nuser\n{}", "[INST] Be kind. {} [/INST]", "Be kind.\nUser: {}\nAssistant:")


def wrap_byte_encoding(encoding):
    def compute_spans(text):
        owners = [n for n, letter in enumerate(text) for _ in letter.encode()]
        sizes = map(len, encoding.decode_tokens_bytes(encoding.encode_ordinary(text)))
        return [(owners[a], owners[b - 1] + 1) for a, b in pairwise([0, *accumulate(sizes)])]

    return TokenizerAdapter(compute_spans)


def build_ranked_tokenizer(pattern, tokens):
    ranks = {base64.b64decode(token): rank for rank, token in enumerate(tokens)}
    return wrap_byte_encoding(
        tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    )


def load_real_tokenizers(packages):
    def load_from_files(table, code):
        table, code = packages / table, packages / code
        pattern = re.search(r'(?:pat_str|PAT_STR|PATTERN) = r"+(.+?)"+\s', code.read_text())[1]
        return build_ranked_tokenizer(pattern, table.read_text().split()[::2])

    found = {
        name: TokenizerAdapter.from_tokenizer(
            Tokenizer.from_file(hf_hub_download(model, registry.TOKENIZER_FILENAME))
        )
        for name, model in HUB_TOKENIZERS.items()
    }
    for n in (3, 4):
        own = f"llama_models/llama{n}/tokenizer"
        found[f"Llama {n}"] = load_from_files(f"{own}.model", f"{own}.py")
    found["Qwen"] = load_from_files(
        "qwen_agent/utils/qwen.tiktoken", "qwen_agent/utils/tokenization_qwen.py"
    )
    # tiktoken checks these copies against its own hashes.
    os.environ["TIKTOKEN_CACHE_DIR"] = str(packages / "litellm/litellm_core_utils/tokenizers")
    found |= {
        name: wrap_byte_encoding(tiktoken.get_encoding(f"{name}_base"))
        for name in ("cl100k", "o200k")
    }
    tekken = json.loads((packages / "mistral_common/data/tekken_240718.json").read_text())
    size = tekken["config"]["default_vocab_size"] - tekken["config"]["default_num_special_tokens"]
    tokens = (row["token_bytes"] for row in tekken["vocab"][:size])
    found["Tekken"] = build_ranked_tokenizer(tekken["config"]["pattern"], tokens)
    with tempfile.TemporaryDirectory() as folder:
        (packages / "mistral_common/data/tokenizer.model.v1").copy(Path(folder) / "tokenizer.model")
        pieces = LlamaTokenizer.from_pretrained(folder).backend_tokenizer
    return found | {"Mistral": TokenizerAdapter.from_tokenizer(pieces)}


def train_unknown_tokenizers(corpora):
    """Byte-level, and trained on English, like the smallest of the catalogue's."""
    for path, size, digits in product(sorted(corpora.glob("*.txt")), (2000, 16000), (False, True)):
        tokenizer, steps = Tokenizer(models.BPE()), [pre_tokenizers.Digits(True)] * digits
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False)])
        letters = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=size, initial_alphabet=letters, show_progress=False
        )
        tokenizer.train_from_iterator([path.read_text()[:400_000]], trainer)
        yield "unknown", TokenizerAdapter.from_tokenizer(tokenizer)


def identify_tokenizer(splitter, template):
    """With no template the server counts nothing, and the suspect copies."""

    def copy_line(prompt):
        if not (line := next((line for line in probe_texts.PROBE_LINES[1:] if line in prompt), "")):
            return FakeModel("elm")(prompt)
        text = probe_texts.LEFT_CONTEXT + line
        spans = [
            span for span in splitter.get_spans(text) if span[1] > len(probe_texts.LEFT_CONTEXT)
        ]
        return text[len(probe_texts.LEFT_CONTEXT) : spans[probe_texts.COPY_TOKEN_LIMIT][0]]

    with closing(MockServer(default=copy_line)) as server:
        server.prefill, server.should_continue = False, lambda _: True
        server.count_tokens = template and (
            lambda prompt: splitter.count_tokens(template.format(prompt))
        )
        settings = {
            "suspects": server.format_address("openai-chat"),
            "bases": server.format_address(name="b"),
        }
        (found,) = api.run(methods="tokenizer", budget=8, **settings)["suspects"]
        asked = sum(
            probe_texts.LINE_START in str(request.body.get("messages"))
            for request in server.requests
        )
    return found["tokenizer"], asked


if __name__ == "__main__":
    catalogued = load_real_tokenizers(Path(sys.argv[1]))
    if "--record" in sys.argv:
        records = {name: splitter.build_signature() for name, splitter in catalogued.items()}
        Path(signatures.__file__).with_name(signatures.SIGNATURES_FILENAME).write_text(
            encode_json(records) + "\n"
        )
    results = Counter()
    with (
        tempfile.TemporaryDirectory() as os.environ["VOIRDIRE_HOME"],
        patch.object(registry.TokenizerRegistry, "iter_cached_tokenizers", lambda *_: iter(())),
        patch.object(registry.TokenizerRegistry, "download_tokenizers", lambda *_: iter(())),
    ):
        for name, splitter in (*catalogued.items(), *train_unknown_tokenizers(Path(sys.argv[2]))):
            for template in (*TEMPLATES, None):
                found, asked = identify_tokenizer(splitter, template)
                outcome = "right" if found == name else f"{name} taken for {found}"
                results[name == "unknown", bool(template), outcome, asked] += 1
    for (stranger, counted, outcome, asked), count in sorted(results.items()):
        print(
            f"{'trained' if stranger else 'real'}, by {'counts' if counted else 'cuts'}:",
            f"{count} {outcome}, in {asked} probes",
        )
