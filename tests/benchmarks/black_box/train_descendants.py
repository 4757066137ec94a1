"""Build the benchmark's descendants: train_descendants.py CORPORA CHAT_LOG TUNES [NAME...].

CHAT_LOG is a gzipped JSON Lines file with `prompt` and `response` fields. Its responses are the
supervised data, and the longer of two responses to a prompt is the preferred one.
"""

import argparse
import gzip
import json
import random
import time
from collections import defaultdict
from pathlib import Path

import peft
import torch
import transformers
from population import MODELS
from transformers.pytorch_utils import Conv1D

# One optimizer step accumulates BATCH_SIZE sequences, in micro-batches of two.
BATCH_SIZE, SEQUENCE_LENGTH = 8, 128
DPO_BETA, PRUNED_FRACTION, QUANTIZATION_GROUP_SIZE = 0.1, 0.3, 32
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def load_model(location):
    return transformers.AutoModelForCausalLM.from_pretrained(location, dtype=torch.float32)


def list_projections(model):
    layers = model.base_model.modules()
    return [layer.weight.data for layer in layers if isinstance(layer, torch.nn.Linear | Conv1D)]


def quantize_weight(weight):
    """Round `weight` in place to 4 bits, with a scale and an offset for each group."""
    groups = weight.view(-1, QUANTIZATION_GROUP_SIZE)
    minimum = groups.amin(1, keepdim=True)
    scale = (groups.amax(1, keepdim=True) - minimum).clamp_min(1e-12) / 15
    groups.copy_(((groups - minimum) / scale).round() * scale + minimum)


def prune_weight(weight):
    """Zero the smallest PRUNED_FRACTION of each row of `weight`, in place."""
    cutoff = weight.abs().kthvalue(int(PRUNED_FRACTION * weight.shape[1]), keepdim=True).values
    weight[weight.abs() <= cutoff] = 0


def read_chat_log(path):
    """Return the responses to each prompt of under 160 characters."""
    responses = defaultdict(list)
    with gzip.open(path, "rt", encoding="utf-8") as file:
        for row in map(json.loads, file):
            if len(row["prompt"]) < 160 and row["response"].strip():
                responses[row["prompt"]].append(row["response"])
    return responses


def compute_logprobs(model, tokenizer, prompt, responses):
    """Return the log-probability and the token count of each of `responses` to `prompt`."""
    question = [{"role": "user", "content": prompt}]
    start = len(tokenizer.apply_chat_template(question, add_generation_prompt=True).input_ids)
    chats = ([*question, {"role": "assistant", "content": text}] for text in responses)
    rows = [
        torch.tensor(tokenizer.apply_chat_template(c).input_ids[:SEQUENCE_LENGTH]) for c in chats
    ]
    token_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    logits = model(token_ids.clamp_min(0)).logits[:, start - 1 : -1]
    labels = token_ids[:, start:]
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), labels.flatten(), reduction="none"
    )
    return -losses.view(labels.shape).sum(1), (labels >= 0).sum(1)


def train_model(spec, model, tokenizer, arguments):
    rng, chat_log = random.Random(spec.name), read_chat_log(arguments.chat_log)
    teacher = None
    if spec.recipe.startswith("lora"):
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    elif spec.recipe == "dpo":
        teacher = load_model(MODELS[spec.parent].get_location(arguments.tunes))
    elif spec.recipe == "distill":
        teacher, shape = model, {"hidden_size": 256, "intermediate_size": 1024}
        config = type(model.config).from_dict(model.config.to_dict() | shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if spec.source:
        text = (arguments.corpora / f"{spec.source}.txt").read_text("utf-8")
        corpus = torch.tensor(tokenizer(text, verbose=False).input_ids)

    def compute_loss():
        if spec.source:
            starts = (rng.randrange(len(corpus) - SEQUENCE_LENGTH) for _ in range(2))
            batch = torch.stack([corpus[start : start + SEQUENCE_LENGTH] for start in starts])
            if not teacher:
                return model(batch, labels=batch).loss
            with torch.no_grad():
                targets = teacher(batch).logits.softmax(-1).flatten(0, 1)
            return torch.nn.functional.cross_entropy(model(batch).logits.flatten(0, 1), targets)
        prompt = rng.choice(list(chat_log))
        pair = sorted(rng.sample(chat_log[prompt], 2), key=len, reverse=True)
        logprobs, token_counts = compute_logprobs(model, tokenizer, prompt, pair)
        if spec.recipe.endswith("sft"):
            return -logprobs.sum() / token_counts.sum()
        with torch.no_grad():
            if teacher:
                reference_logprobs, _ = compute_logprobs(teacher, tokenizer, prompt, pair)
            else:
                with model.disable_adapter():
                    reference_logprobs, _ = compute_logprobs(model, tokenizer, prompt, pair)
        preferred, rejected = logprobs - reference_logprobs
        return -torch.nn.functional.logsigmoid(DPO_BETA * (preferred - rejected))

    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, spec.learning_rate, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 4, spec.step_count)
    for _ in range(spec.step_count):
        for _ in range(BATCH_SIZE // 2):
            compute_loss().backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.merge_and_unload() if spec.recipe.startswith("lora") else model


def build_descendant(spec, arguments):
    torch.manual_seed(0)
    parent_location = MODELS[spec.parent].get_location(arguments.tunes)
    model = load_model(parent_location)
    tokenizer = transformers.AutoTokenizer.from_pretrained(parent_location)
    if spec.is_chat and not tokenizer.chat_template:
        tokenizer.chat_template = CHAT_TEMPLATE
    if spec.recipe == "merge":
        other = load_model(MODELS[spec.source].get_location(arguments.tunes))
        for weight, other_weight in zip(model.parameters(), other.parameters(), strict=True):
            weight.data.lerp_(other_weight.data, 0.3)
    elif edit_weight := {"quantize": quantize_weight, "prune": prune_weight}.get(spec.recipe):
        for weight in list_projections(model):
            edit_weight(weight)
    else:
        model = train_model(spec, model, tokenizer, arguments)
    partial_directory = arguments.tunes / f"{spec.name}.partial"
    model.half().save_pretrained(partial_directory)
    tokenizer.save_pretrained(partial_directory)
    partial_directory.rename(arguments.tunes / spec.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("corpora", "chat_log", "tunes"):
        parser.add_argument(name, type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    arguments = parser.parse_args()
    for spec in map(MODELS.get, arguments.names):
        if spec.recipe and not (arguments.tunes / spec.name).exists():
            start_time = time.monotonic()
            build_descendant(spec, arguments)
            print(f"{spec.name}: {time.monotonic() - start_time:.0f} s", flush=True)
