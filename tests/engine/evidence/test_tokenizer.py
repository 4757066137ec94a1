"""A suspect's tokenizer is named from token counts, or from where the limit cuts its text."""

import pytest
from case_builders import build_fake_case, write_case
from fake_models import FakeModel
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from voirdire.engine.evidence.inheritance.null_thresholds import CALIBRATION_TEXT
from voirdire.engine.models.tokenizers import probe_texts, registry, signatures


def train_tokenizer(size, text):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([text], trainer)
    return tokenizer


@pytest.fixture
def tokenizers(tmp_path, monkeypatch):
    """Two that stand for the catalogue's, and a near neighbour of one of them."""
    text = CALIBRATION_TEXT + " ".join(probe_texts.PROBE_LINES)
    made = {
        "GPT-2": train_tokenizer(420, text),
        "Qwen": train_tokenizer(560, text),
        "unknown": train_tokenizer(420, text),
    }
    made["unknown"].add_tokens(["     ", "55", "77", "88"])
    for name, tokenizer in made.items():
        tokenizer.save(str(tmp_path / name))
    at_hand = {"openai-community/gpt2": str(tmp_path / "GPT-2")}

    def download_file(model, _):
        return str(tmp_path / ("Qwen" if "Qwen" in model else "GPT-2"))

    monkeypatch.setattr(registry, "try_to_load_from_cache", lambda model, _: at_hand.get(model))
    monkeypatch.setattr(registry, "hf_hub_download", download_file)
    monkeypatch.setattr(registry, "load_signatures", dict)
    return made


@pytest.fixture
def run(cli, server, tmp_path):
    def run_command(name="run", dialect="vllm", **settings):
        settings = {"methods": ["inheritance", "tokenizer", "bleu"]} | settings
        case = write_case(
            tmp_path / "case.toml", build_fake_case(server, ["acme"], dialect=dialect, **settings)
        )
        return cli(name, case, "--json").suspect

    return run_command


@pytest.mark.parametrize("dialect", ["vllm", "openai-chat"])
@pytest.mark.parametrize("name", ["GPT-2", "Qwen", "unknown"])
def test_counts_name_it_behind_a_hidden_prompt_in_four_queries(
    run, server, tokenizers, name, dialect
):
    server.count_tokens = lambda prompt: len(tokenizers[name].encode(f"Be kind.\nUser\n{prompt}\n"))
    found = run("check", dialect)
    assert (found["tokenizer"], found["queries"]) == (name, 4)


@pytest.mark.parametrize(("name", "extra"), [("GPT-2", 0), ("Qwen", 1)])
def test_it_rides_on_a_runs_queries_and_decides_nothing(run, server, tokenizers, name, extra):
    server.models["acme"] = FakeModel("elm", 0.2)
    server.count_tokens = lambda prompt: len(tokenizers[name].encode(prompt))
    without, with_it = run(methods=["inheritance", "bleu"]), run()
    assert (without.pop("tokenizer"), with_it.pop("tokenizer")) == (None, name)
    assert (with_it["base"], with_it["queries"]) == ("elm", without["queries"] + extra)
    alone = run(methods=["tokenizer"], budget=12)
    assert (alone["verdict"], alone["tokenizer"]) == ("inconclusive", name)


@pytest.mark.parametrize("name", ["GPT-2", "Qwen", "unknown"])
def test_without_counts_the_cut_at_the_limit_names_it(run, server, tokenizers, name):
    def copy_line(prompt):
        line = next((line for line in probe_texts.PROBE_LINES[1:] if prompt.startswith(line)), "")
        ids = (
            tokenizers[name]
            .encode(line.removeprefix(probe_texts.LINE_START))
            .ids[: probe_texts.COPY_TOKEN_LIMIT]
        )
        return tokenizers[name].decode(ids, skip_special_tokens=False) or FakeModel("elm")(prompt)

    server.models["acme"] = copy_line
    assert run()["tokenizer"] == name


def test_a_count_that_never_varies_names_nothing(run, server, tokenizers):
    server.count_tokens = lambda _: 7
    assert run()["tokenizer"] is None


def test_it_orders_the_lineup(run, server, tokenizers):
    server.count_tokens = lambda prompt: len(tokenizers["GPT-2"].encode(prompt))
    server.models["acme"] = FakeModel("Qwen2.5-7B")
    found = run(bases=["Qwen2.5-7B", "gpt2"], methods=["tokenizer", "bleu"], budget=12)
    assert (found["methods"]["bleu"]["pick"], found["ranking"][0]) == ("Qwen2.5-7B", "gpt2")


@pytest.mark.parametrize("dialect", ["vllm", "openai-chat"])
def test_a_recorded_one_needs_no_file_even_when_the_verdict_comes_first(
    run, server, tokenizers, monkeypatch, dialect
):
    own = signatures.TokenizerAdapter.from_tokenizer(tokenizers["unknown"])
    monkeypatch.setattr(registry, "load_signatures", lambda: {"Llama 3": own.build_signature()})
    server.count_tokens = lambda prompt: own.count_tokens(f"Be kind.\nUser\n{prompt}\n")
    assert run(dialect=dialect)["tokenizer"] == "Llama 3"
    assert run(dialect=dialect, methods=["tokenizer", "bleu"], budget=8)["tokenizer"] == "Llama 3"


def test_the_shipped_records_cover_the_probes_and_tell_the_tokenizers_apart():
    records, blank = (
        signatures.load_signatures(),
        signatures.TokenizerAdapter(lambda _: []).build_signature(),
    )
    assert records.keys() <= {model.family.tokenizer for model in registry.list_catalogue_entries()}
    for record in records.values():
        assert (record.token_counts.keys(), record.line_spans.keys()) == (
            blank.token_counts.keys(),
            blank.line_spans.keys(),
        )
    assert (
        len({tuple(record.token_counts.values()) for record in records.values()})
        == len(records)
        > 9
    )


def test_two_records_that_both_fit_call_for_another_query(run, server, tokenizers, monkeypatch):
    own, late = (
        signatures.TokenizerAdapter.from_tokenizer(tokenizers["unknown"]),
        probe_texts.PROBE_LINES[2],
    )
    twin = signatures.TokenizerAdapter(lambda text: own.get_spans(text) * (1 + (late in text)))
    monkeypatch.setattr(
        registry,
        "load_signatures",
        lambda: {"Llama 3": twin.build_signature(), "Yi": own.build_signature()},
    )
    server.count_tokens = own.count_tokens
    assert (run("check")["tokenizer"], run()["tokenizer"]) == (None, "Yi")
