"""Time a verdict on random weights of real size: large.py TOKENIZER FOLDER [DEVICE].

The base has the shape of Llama 3 8B. One suspect is that model, and the other a stranger.
"""

import sys
import time
from contextlib import closing
from pathlib import Path

import torch
import transformers
from case_builders import ListEventStore

from voirdire.engine.case.schema import build_case
from voirdire.engine.runner.session_runner import SessionRunner

# Width, feed-forward width and layers.
SHAPES = {
    "base": (4096, 14336, 32),
    "sibling": (4096, 14336, 32),
    "filler": (3072, 8192, 28),
    "small": (2048, 8192, 16),
    "stranger": (2048, 8192, 16),
}


def build_model(folder, tokenizer, device, width, inner, layers):
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=8,
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    tokenizer, folder = transformers.AutoTokenizer.from_pretrained(sys.argv[1]), Path(sys.argv[2])
    device = sys.argv[3] if sys.argv[3:] else "cuda"
    for name, shape in SHAPES.items():
        if not (folder / name).exists():
            build_model(folder / name, tokenizer, device, *shape)
    torch.cuda.empty_cache()
    # The first run also hashes the files. At 17 GB the models take turns, and at 12 they offload.
    for logprobs, memory_gb in ((20, None), (20, None), (0, None), (0, 17), (20, 12)):
        case = build_case(
            {
                "suspects": [folder / "base", folder / "stranger"],
                "bases": [{"model": folder / "base", "parent": "none"}],
                "fillers": [folder / name for name in ("sibling", "filler", "small")],
                "default_fillers": False,
                "methods": ["inheritance"],
            },
            {"logprobs": logprobs, "device": device, "memory_gb": memory_gb, "budget": 12},
        )
        torch.cuda.reset_peak_memory_stats()
        started = time.monotonic()
        with closing(SessionRunner(case, ListEventStore())) as work:
            work.prepare()
            prepared, state = time.monotonic(), work.run()
        print(
            f"{logprobs} log-probabilities, memory_gb {memory_gb}:",
            f"{prepared - started:.0f} s to prepare, {time.monotonic() - prepared:.0f} s to ask,",
            f"{torch.cuda.max_memory_allocated() / 1e9:.0f} GB",
        )
        for dossier in state.suspect_states.values():
            print(f"  {dossier.verdict.outcome} in {dossier.budget_used}: {dossier.verdict.reason}")
