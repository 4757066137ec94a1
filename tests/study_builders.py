"""A study on tiny models, whose label follows from one word."""

import json
import random

import model_builders
from case_builders import write_case

LABEL_WORDS = {"up": "a", "down": "s"}
NEUTRAL_WORDS = ["one,", "two,", "three,", "four,", "five,", "six,"]


def build_models(folder):
    small = {"initializer_range": 0.05}
    return {
        "masked": model_builders.build_model(folder / "masked", "bert", kind="MaskedLM", **small),
        "decoder": model_builders.build_model(
            folder / "decoder", "llama", max_position_embeddings=512, **small
        ),
        "t5": model_builders.build_t5(folder / "t5"),
    }


def write_study(folder, built, kinds=("fine-tuned", "manual"), pairs=False, **settings):
    chance, rows = random.Random(0), []
    for n in range(120):
        label, clue = (("up", "the"), ("down", "in"))[n % 2]
        words = chance.choices(NEUTRAL_WORDS, k=3)
        words.insert(chance.randint(1, 3), clue)
        rows.append({"text": " ".join(words), "label": label, "rationale": clue})
        rows[-1] |= {"second": "so"} if pairs else {}
    (folder / "own.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    prompts = {use: {"words": LABEL_WORDS} for use in ("manual", "decoder")}
    learners = [
        {"kind": kind, "name": kind, "model": built["decoder" if kind == "decoder" else "masked"]}
        | {"learning_rate": 0.01, "t5": built["t5"], "beam": 2, "candidates": 2}
        for kind in kinds
    ]
    study = {"tasks": [{"data": "own.jsonl", "prompts": prompts}], "models": learners}
    return write_case(folder / "study.toml", study | {"test_examples": 6} | settings)
