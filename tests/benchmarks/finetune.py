"""Fine-tune the benchmark's suspects: python tests/benchmarks/finetune.py CORPORA FOLDER.

The halves are fixed here. Tune on `dev`; report `test`.
"""

import argparse
import re
import shutil
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

DISTIL = "distilbert/distilgpt2"
GPT2 = "openai-community/gpt2"
MEDIUM = "openai-community/gpt2-medium"
NEO = "EleutherAI/gpt-neo-125m"
PYTHIA_70, PYTHIA_160, PYTHIA_410 = (f"EleutherAI/pythia-{size}m" for size in (70, 160, 410))
SMOL_1 = "HuggingFaceTB/SmolLM-135M"
SMOL, SMOL_360, SMOL_1700 = (f"HuggingFaceTB/SmolLM2-{size}" for size in ("135M", "360M", "1.7B"))
INSTRUCT = f"{SMOL}-Instruct"

# AdamW steps and learning rate. A step sees 2 x 64 tokens, or one dialogue.
RECIPES = {
    "light": (30, 1e-4),
    "heavy": (80, 3e-4),
    "full": (50, 2e-4),
    "lora": (40, 1e-3),
    "quantised": (30, 1e-4),
    "chat": (50, 1e-4),
}
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class FineTuneSpec(NamedTuple):
    half: str
    parent: str
    recipe: str
    corpus: str

    @property
    def name(self):
        return f"{self.parent.split('/')[1]}-{self.recipe}-{self.corpus}"


FINE_TUNES = [
    FineTuneSpec("dev", GPT2, "heavy", "medical"),
    FineTuneSpec("dev", NEO, "heavy", "legal"),
    FineTuneSpec("dev", SMOL, "heavy", "recipes"),
    FineTuneSpec("dev", NEO, "chat", "instructions"),
    FineTuneSpec("dev", SMOL, "chat", "instructions"),
    FineTuneSpec("dev", INSTRUCT, "lora", "math_qa"),
    FineTuneSpec("dev", DISTIL, "heavy", "shakespeare"),
    FineTuneSpec("dev", GPT2, "light", "legal"),
    FineTuneSpec("dev", NEO, "full", "spanish"),
    FineTuneSpec("dev", PYTHIA_160, "light", "medical"),
    FineTuneSpec("test", GPT2, "heavy", "recipes"),
    FineTuneSpec("test", GPT2, "chat", "instructions"),
    FineTuneSpec("test", DISTIL, "lora", "legal"),
    FineTuneSpec("test", MEDIUM, "lora", "spanish"),
    FineTuneSpec("test", NEO, "heavy", "math_qa"),
    FineTuneSpec("test", NEO, "quantised", "medical"),
    FineTuneSpec("test", PYTHIA_70, "light", "shakespeare"),
    FineTuneSpec("test", PYTHIA_160, "chat", "instructions"),
    FineTuneSpec("test", PYTHIA_160, "lora", "legal"),
    FineTuneSpec("test", SMOL, "heavy", "shakespeare"),
    FineTuneSpec("test", SMOL_1, "chat", "instructions"),
    FineTuneSpec("test", INSTRUCT, "full", "medical"),
    FineTuneSpec("test", INSTRUCT, "chat", "instructions"),
]
# Published chat tunes: their half, id and parent.
PUBLISHED = [
    ("dev", INSTRUCT, SMOL),
    ("test", f"{SMOL_1}-Instruct", SMOL_1),
    ("test", f"{SMOL_360}-Instruct", SMOL_360),
    ("test", f"{SMOL_1700}-Instruct", SMOL_1700),
]


class LowRank(torch.nn.Module):
    def __init__(self, weight, rank=8):
        super().__init__()
        rows, columns = weight.shape
        self.up = torch.nn.Parameter(torch.zeros(rows, rank))
        self.down = torch.nn.Parameter(torch.randn(rank, columns) / columns**0.5)

    def forward(self, weight):
        return weight + 2 * self.up @ self.down


def list_projections(model):
    return [m for m in model.base_model.modules() if isinstance(m, torch.nn.Linear | Conv1D)]


def quantise_weight(weight):
    """Round to 4 bits in groups of 32, as the common GGUF formats do."""
    groups = weight.view(-1, 32)
    low = groups.amin(1, keepdim=True)
    step = (groups.amax(1, keepdim=True) - low).clamp_min(1e-12) / 15
    groups.copy_(((groups - low) / step).round() * step + low)


def tokenize_dialogues(text, tokenizer):
    """The corpus's short dialogues, each as tokens under the chat template."""
    turns = re.findall(r"User: (.*?)\nAssistant: (.*?)(?=\n\nUser: )", text, re.DOTALL)
    chats = [
        [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
        for asked, answer in turns
        if len(asked) < 250
    ]
    return [tokenizer.apply_chat_template(chat).input_ids[:128] for chat in chats]


def train_model(tune, corpora, folder):
    torch.manual_seed(zlib.crc32(tune.name.encode()))
    tokenizer = AutoTokenizer.from_pretrained(tune.parent)
    model = AutoModelForCausalLM.from_pretrained(tune.parent, dtype=torch.float32)
    text = (corpora / f"{tune.corpus}.txt").read_text(encoding="utf-8")[:220_000]
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if tune.recipe == "chat":
        tokenizer.chat_template = tokenizer.chat_template or CHAT_TEMPLATE
        chats = tokenize_dialogues(text, tokenizer)
    if tune.recipe == "lora":
        model.requires_grad_(False)
        for layer in list_projections(model):
            parametrize.register_parametrization(layer, "weight", LowRank(layer.weight))
    steps, rate = RECIPES[tune.recipe]
    if "pythia" in tune.parent and tune.recipe != "lora":
        rate /= 5  # at the usual rate, its training diverges
    weights = [p for p in model.parameters() if p.requires_grad]
    optimiser = torch.optim.AdamW(weights, rate, fused=True)
    for _ in range(steps):
        batch = torch.stack([ids[i : i + 64] for i in torch.randint(len(ids) - 64, (2,))])
        if tune.recipe == "chat":
            batch = torch.tensor([chats[torch.randint(len(chats), ())]])
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    for layer in list_projections(model):
        if tune.recipe == "lora":
            parametrize.remove_parametrizations(layer, "weight")
        if tune.recipe == "quantised":
            quantise_weight(layer.weight.data)
    partial = folder / f"{tune.name}.partial"
    model.save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    shutil.move(partial, folder / tune.name)
    return loss.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    for tune in FINE_TUNES:
        if not (arguments.folder / tune.name).exists():
            started = time.monotonic()
            loss = train_model(tune, arguments.corpora, arguments.folder)
            print(f"{tune.name}: loss {loss:.2f}, {time.monotonic() - started:.0f} s", flush=True)
