"""A checkpoint needs its own tokenizer, and stops at every token that ends its turn."""

import copy

import model_builders
import pytest
import torch
import transformers
from case_builders import open_model
from checkpoint_helpers import assert_loads_as, assert_refused, update_json

from voirdire.engine.classifiers.encoder import Encoder
from voirdire.engine.classifiers.fine_tuning import FineTunedClassifier
from voirdire.engine.core.errors import BadInput
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.models.local.stop_tokens import find_stop_token_ids
from voirdire.engine.records import Decoding
from voirdire.sessions import api

LOOP = "{% for m in messages %}BODY{% endfor %}"


def delete_tokenizer(directory, pattern="tokenizer*"):
    for path in directory.glob(pattern):
        path.unlink()


def extend_tokenizer(*tokens, special=True):
    tokenizer = copy.deepcopy(model_builders.build_tokenizer())
    tokenizer.add_tokens(list(tokens), special_tokens=special)
    return tokenizer


@pytest.mark.parametrize("architecture", ["bert", "roberta", "gpt2", "llama", "xlnet"])
def test_missing_tokenizer_is_refused_for_every_use(tmp_path, architecture):
    model_builders.build_model(tmp_path, architecture, kind="SequenceClassification")
    delete_tokenizer(tmp_path)
    encoder = Encoder(str(tmp_path), ModelCache("cpu"), lambda _: None)
    for load in (
        lambda: open_model(str(tmp_path)).generate(["one"], Decoding(1)),
        lambda: api.explain(tmp_path, "one"),
        lambda: encoder.network,
        lambda: FineTunedClassifier(encoder, 2, None, 16),
    ):
        with pytest.raises(BadInput, match=r"its tokenizer's files|the tokenizer of"):
            load()


def test_legacy_tokenizer_files_load_only_if_complete(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_builders.build_model(tmp_path))
    delete_tokenizer(tmp_path)
    model_builders.build_tokenizer().backend_tokenizer.model.save(str(tmp_path))
    assert_loads_as(tmp_path, model)
    (tmp_path / "merges.txt").unlink()
    assert_refused(tmp_path, "tokenizer.*merges")


@pytest.mark.parametrize("filename", ["tokenizer.json", "tokenizer_config.json"])
def test_partial_tokenizer_is_refused(tmp_path, filename):
    model_builders.build_model(tmp_path, "bert")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "The", "the", "at"]
    indices = {token: index for index, token in enumerate(vocabulary)}
    transformers.BertTokenizer(indices, do_lower_case=False).save_pretrained(tmp_path)
    delete_tokenizer(tmp_path, filename)
    assert_refused(tmp_path, filename)


@pytest.mark.parametrize("row_count", [300, 699, 3000])
def test_tokenizer_of_another_size_is_refused(tmp_path, row_count):
    model_builders.build_decoder(tmp_path, vocab_size=row_count)
    assert_refused(tmp_path, f"tokenizer has 700 tokens.* {row_count:,} rows")


def test_padded_embeddings_load(tmp_path):
    assert_loads_as(tmp_path, model_builders.build_decoder(tmp_path, vocab_size=768))


def test_special_token_without_an_embedding_is_refused_only_in_an_input(tmp_path):
    model = model_builders.build_decoder(tmp_path)
    extend_tokenizer("<image>").save_pretrained(tmp_path)
    assert_loads_as(tmp_path, model)
    with pytest.raises(BadInput, match=r"tokenizer .* '<image>'"):
        open_model(str(tmp_path)).generate(["one <image> two"], Decoding(2))


@pytest.mark.parametrize("source", ["tokenizer", "config", "generation_config", "template"])
def test_generation_stops_at_a_token_that_one_file_declares(tmp_path, source):
    tokenizer, stop_id = extend_tokenizer("<stop>"), model_builders.VOCABULARY_SIZE
    model = model_builders.build_decoder(tmp_path, vocab_size=stop_id + 1)
    prompt_ids = tokenizer("Monday", return_tensors="pt").input_ids
    new_ids = model.generate(prompt_ids, max_new_tokens=3, do_sample=False)[0, -3:].tolist()
    with torch.no_grad():  # the third new token becomes <stop>
        model.lm_head.weight[[new_ids[2], stop_id]] = model.lm_head.weight[[stop_id, new_ids[2]]]
    model.save_pretrained(tmp_path)
    if source == "tokenizer":
        tokenizer.eos_token = "<stop>"
    elif source == "template":
        tokenizer.chat_template = LOOP.replace("BODY", "{{ m.content }}<stop>\n")
    else:
        update_json(tmp_path / f"{source}.json", eos_token_id=[stop_id])
    tokenizer.save_pretrained(tmp_path)
    response, _ = open_model(str(tmp_path)).generate(["Monday", "one, two"], Decoding(8))
    assert (response.completion_tokens, response.finish) == (2, "stop")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("<role>{{ m.content }} <stop>", {"<stop>"}),
        ("<role>{{ m.content }}{{ '<stop>' if loop.last else '<pause>' }}", {"<stop>"}),
        ("<role>{{ m.content }}", {"<role>"}),
        ("{{ m.content }}\nUser: <role>", set()),
        ("{{ raise_exception('unsupported') }}", set()),
    ],
)
def test_turn_terminator_is_read_from_the_chat_template(body, expected):
    tokenizer = extend_tokenizer("<role>", "<stop>", "<pause>", special=False)
    tokenizer.chat_template = LOOP.replace("BODY", body)
    config = transformers.LlamaConfig(eos_token_id=5)  # an ordinary token, so it is ignored
    stop_ids = find_stop_token_ids(tokenizer, config)
    assert set(tokenizer.convert_ids_to_tokens(stop_ids)) == {"<end>", *expected}
