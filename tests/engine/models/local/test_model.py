import json
import pickle
import shutil
from pathlib import Path

import model_builders
import pytest
import torch
import transformers
from case_builders import open_model

from voirdire.engine.classifiers.encoder import Encoder
from voirdire.engine.core.errors import BadInput
from voirdire.engine.models import cache
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.models.protocol import ScoringRequest
from voirdire.engine.records import Decoding, Query

PROMPTS = ["Monday", "one, two, three, four, five", "She flew from London to", "你好 🙂", "a\ud800"]


@pytest.fixture
def copy(tiny_models, tmp_path):
    return Path(shutil.copytree(tiny_models[0], tmp_path / "copy"))


def generate_texts(model, prompts=PROMPTS, decoding=Decoding(8)):  # noqa: B008
    return [response.text for response in model.generate(prompts, decoding)]


@pytest.mark.parametrize("architecture", model_builders.ARCHITECTURES)
@pytest.mark.parametrize("decoding", [Decoding(8), Decoding(8, 1.0, 50, 7)])
def test_a_batch_gives_the_same_text_as_one_at_a_time(tmp_path, architecture, decoding):
    folder = model_builders.build_model(tmp_path, architecture)
    together = generate_texts(open_model(folder), decoding=decoding)
    model = open_model(folder)
    assert together == [generate_texts(model, [prompt], decoding)[0] for prompt in PROMPTS]
    assert any(together)


def test_greedy_text_is_what_transformers_gives(tiny_models):
    network = transformers.AutoModelForCausalLM.from_pretrained(tiny_models[0])
    ids = model_builders.build_tokenizer()(PROMPTS[1], return_tensors="pt").input_ids
    new = network.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    expected = model_builders.build_tokenizer().decode(new, skip_special_tokens=True)
    assert generate_texts(open_model(tiny_models[0]), PROMPTS[1:2]) == [expected]


@pytest.mark.parametrize("architecture", sorted(set(model_builders.ARCHITECTURES) - {"xlnet"}))
def test_reading_gives_each_tokens_log_probability(tmp_path, architecture):
    model = open_model(model_builders.build_model(tmp_path, architecture))
    steps = model.score_tokens([ScoringRequest(PROMPTS[2], 1), ScoringRequest(PROMPTS[1] * 2, 1)])[
        0
    ]
    ids = model_builders.build_tokenizer()(PROMPTS[2], return_tensors="pt").input_ids
    logprobs = model.load_engine().model(ids).logits[0, :-1].log_softmax(-1)
    expected = logprobs.gather(1, ids[0, 1:, None])[:, 0].tolist()
    assert [step.logprob for step in steps] == pytest.approx(expected, abs=2e-3)


def test_the_seed_decides_a_sample(tiny_models):
    model = open_model(tiny_models[0])
    first, again, other = (
        generate_texts(model, decoding=Decoding(8, 1.0, 0, seed)) for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_models_own_generation_settings_do_not_apply(tiny_models, copy):
    settings = {"do_sample": True, "repetition_penalty": 9.0, "num_beams": 3, "eos_token_id": 0}
    (copy / "generation_config.json").write_text(json.dumps(settings))
    assert generate_texts(open_model(str(copy))) == generate_texts(open_model(tiny_models[0]))


def test_code_that_comes_with_a_model_is_not_run(copy):
    (copy / "own.py").write_text(f"open({str(copy / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(BadInput, match="--trust-model-code"):
        generate_texts(open_model(str(copy)))
    assert not (copy / "ran").exists()


def test_an_unsafe_pickle_is_not_loaded(copy):
    class Marker:
        def __reduce__(self):
            return Path.touch, (copy / "ran",)

    (copy / "model.safetensors").unlink()
    torch.save({"weight": Marker()}, copy / "pytorch_model.bin", pickle_module=pickle)
    with pytest.raises(BadInput, match="--trust-model-code"):
        generate_texts(open_model(str(copy)))
    assert not (copy / "ran").exists()


def test_a_query_longer_than_the_context_is_refused(tiny_models):
    with pytest.raises(BadInput, match="256-token context"):
        generate_texts(open_model(tiny_models[0]), ["word " * 400])


def test_models_are_released_to_stay_within_the_budget(tiny_models):
    memory, said = ModelCache("cpu", 1.5 * open_model(tiny_models[0]).size_bytes / 1e9), []
    first, second = (open_model(folder, said.append, memory) for folder in tiny_models[:2])
    for model in (first, first, second, first):
        generate_texts(model)
    assert [p.task.split("/")[-1] for p in said] == ["ash", "elm", "ash"]


def test_the_cache_follows_the_weights_and_the_settings(tiny_models, copy):
    def is_loaded_for(folder, decoding):
        said = []
        cache.generate_cached_responses(
            open_model(folder, said.append), PROMPTS, decoding, lambda _: None
        )
        return bool(said)

    assert is_loaded_for(tiny_models[0], Decoding(8))
    assert not is_loaded_for(str(copy), Decoding(8))
    assert is_loaded_for(str(copy), Decoding(9))
    shutil.copy2(Path(tiny_models[1]) / "model.safetensors", copy)
    assert is_loaded_for(str(copy), Decoding(8))


def test_a_torn_cache_loses_only_its_last_entry(home):
    cache.DiskCache(int, "test").add_values({"a": 1})
    (path,) = (home / "cache").iterdir()
    path.write_bytes(path.read_bytes() + b'\n{"b":')
    cache.DiskCache(int, "test").add_values({"c": 3})
    assert cache.DiskCache(int, "test").values == {"a": 1, "c": 3}


def test_a_message_goes_through_the_chat_template_and_plain_text_does_not(copy):
    template = "{% for m in messages %}{{ m.role }} says {{ m.content }}. {% endfor %}Reply:"
    (copy / "chat_template.jinja").write_text(template)
    model, context = open_model(str(copy)), (("system", "be brief"),)
    message = Query(
        "one, two", "typed", context=context, mode=model.user_query_mode, decoding=Decoding(8)
    )
    answers = model.submit([message, Query("one, two", "bank", decoding=Decoding(8))])
    expected = generate_texts(
        model, ["system says be brief. user says one, two. Reply:", "one, two"]
    )
    assert [answer.result().text for answer in answers] == expected


def test_listed_log_probabilities_are_those_of_a_plain_pass(tiny_models):
    model = open_model(tiny_models[0])
    (response,) = model.generate([PROMPTS[2]], Decoding(3, 1.4, logprobs=20))
    ids = model_builders.build_tokenizer()(PROMPTS[2], return_tensors="pt").input_ids
    best = model.load_engine().model(ids).logits[0, -1].log_softmax(-1).max().item()
    assert max(response.logprobs[0][1].values()) == pytest.approx(best, abs=2e-3)
    assert (response.prompt_tokens, response.completion_tokens) == (ids.shape[1], 3)


def test_a_fingerprint_does_not_depend_on_free_memory_but_the_cache_does(tiny_models):
    roomy, cramped = (open_model(tiny_models[0], memory=ModelCache("cpu", gb)) for gb in (1, 1e-6))
    assert roomy.resolve_identity() == cramped.resolve_identity()
    assert roomy.cache_key != cramped.cache_key


def test_an_encoder_counts_against_the_same_budget(tiny_models, tiny_encoder):
    memory, said = ModelCache("cpu", 1.2 * open_model(tiny_models[0]).size_bytes / 1e9), []
    model = open_model(tiny_models[0], said.append, memory)
    generate_texts(model)
    assert Encoder(tiny_encoder, memory, lambda _: None).network
    generate_texts(model)
    assert len(said) == 2
