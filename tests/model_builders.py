"""Tiny, randomly initialised models, built on the spot."""

import copy
import functools
from importlib.resources import files

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from voirdire.engine.models.remote.capability_probe import CAPABILITY_PROBES

VOCABULARY_SIZE = 700
COMMON_SETTINGS = {
    "vocab_size": VOCABULARY_SIZE,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
BERT_LIKE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GPT_LIKE = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}
# Every architecture in the paper's Table II, and Llama's.
ARCHITECTURES = {
    "gpt2": GPT_LIKE,
    "gptj": GPT_LIKE | {"rotary_dim": 4},
    "codegen": GPT_LIKE | {"rotary_dim": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "opt": BERT_LIKE | {"ffn_dim": 64, "word_embed_proj_dim": 16, "init_std": 0.5},
    "gpt_neo": BERT_LIKE | {"attention_types": [[["global", "local"], 1]]},
    "xlnet": {"d_model": 32, "n_layer": 2, "n_head": 4, "d_head": 8, "d_inner": 64},
    "bert": BERT_LIKE | {"intermediate_size": 64},
    "llama": BERT_LIKE | {"intermediate_size": 64},
}
ENCODERS = {
    "bert": ARCHITECTURES["bert"],
    "roberta": ARCHITECTURES["bert"],
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 64},
}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "decoder_start_token_id": 0}


@functools.cache
def build_tokenizer(with_mask_token=False):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=["<end>", "<mask>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = files("voirdire.engine.evidence.inheritance").joinpath("words.txt").read_text()
    core.train_from_iterator([words, *(check.prompt for check in CAPABILITY_PROBES)], trainer)
    extras = {"mask_token": "<mask>", "cls_token": "<end>"} if with_mask_token else {}
    if with_mask_token:
        core.post_processor = processors.TemplateProcessing("<end> $A <end>", None, [("<end>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", **extras)


def build_model(folder, architecture="gpt2", seed=0, kind="", **changes):
    """Save a model whose large weights give it firm, varied opinions."""
    settings = (
        COMMON_SETTINGS
        | {"initializer_range": 0.5}
        | (ARCHITECTURES | ENCODERS)[architecture]
        | changes
    )
    if architecture == "gpt_neo":
        settings["num_layers"] = settings.pop("num_hidden_layers")
        settings["num_heads"] = settings.pop("num_attention_heads")
    config = transformers.AutoConfig.for_model(architecture, **settings)
    torch.manual_seed(seed)
    # MiniLM is published as a bare encoder, with no language-model head.
    maker = transformers.AutoModel if architecture == "bert" else transformers.AutoModelForCausalLM
    maker = getattr(transformers, f"AutoModelFor{kind}") if kind else maker
    maker.from_config(config).save_pretrained(folder)
    build_tokenizer(with_mask_token=architecture in ENCODERS and bool(kind)).save_pretrained(folder)
    return str(folder)


def build_decoder(directory, architecture="llama", **changes):
    """Save a decoder with untied embeddings, and return the model."""
    settings = COMMON_SETTINGS | ARCHITECTURES["llama"] | {"num_key_value_heads": 4, "head_dim": 8}
    settings |= {"initializer_range": 0.5, "tie_word_embeddings": False} | changes
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return model


def build_t5(folder):
    words = copy.deepcopy(build_tokenizer())
    words.add_tokens([f"<extra_id_{n}>" for n in range(3)], special_tokens=True)
    torch.manual_seed(0)
    config = transformers.T5Config(**COMMON_SETTINGS | T5 | {"vocab_size": len(words)})
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)
