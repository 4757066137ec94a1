"""Build a tiny model of any causal architecture, and hold voirdire to its plain forward pass."""

import model_builders
import numpy as np
import torch
import transformers
from case_builders import open_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from voirdire.engine.classifiers.inputs import get_baseline_token_id
from voirdire.engine.core.errors import BadInput
from voirdire.engine.explain.huggingface_model import ExplainOptions, HuggingFaceModel
from voirdire.engine.explain.subject import iter_attributions
from voirdire.engine.models.local.loader import ModelLoader
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.models.protocol import Capability, ScoringRequest
from voirdire.engine.records import Decoding

ALL_ARCHITECTURES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# These make music, draft for another model, or have a vision tower that cannot be made small.
UNBUILDABLE = {"musicgen", "musicgen_melody", "gemma4_assistant", "gemma4_unified_assistant"}
UNBUILDABLE |= {"gemma3n", "dots3_note"}
MAX_PARAMETERS = 2e7
# A size, and the settings that get it wherever a configuration has them.
FIELDS_BY_SIZE = {
    32: """hidden_size n_embd d_model emb_dim embed_dim embedding_size word_embed_proj_dim
        attention_hidden_size lru_width input_embedding_size output_embedding_size embedding_dim
        intermediate_size n_inner ffn_dim d_inner d_ff dff ffn_hidden_size decoder_ffn_dim
        encoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size dim_ff
        shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size feed_forward_size
        moe_shared_expert_intermediate_size dense_intermediate_size mamba_d_ssm
        shared_experts_intermediate_size mlp_only_intermediate_size""",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks
        num_attention_heads n_head n_heads num_heads num_key_value_heads decoder_attention_heads
        encoder_attention_heads attention_heads num_experts num_local_experts n_routed_experts
        moe_num_experts rotary_dim linear_num_key_heads linear_num_value_heads linear_num_heads
        index_n_heads zero_expert_num num_global_key_value_heads swa_num_attention_heads
        swa_num_key_value_heads""",
    8: """head_dim d_head dim_head v_head_dim qk_rope_head_dim qk_nope_head_dim kv_lora_rank
        q_lora_rank linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state
        state_size ssm_state_size mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim
        chunk_size mamba_chunk_size hidden_size_per_layer_input global_head_dim kv_channels
        attention_head_size o_lora_rank swa_head_dim laurel_rank""",
    16: "index_head_dim",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts",
    1: """n_shared_experts n_group topk_group n_groups mamba_n_groups first_k_dense_replace
        num_expert_group""",
    0: "bos_token_id eos_token_id pad_token_id num_kv_shared_layers",
    256: "max_position_embeddings n_positions",
    model_builders.VOCABULARY_SIZE: (
        "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size"
    ),
}
SMALL_SETTINGS = {name: size for size, names in FIELDS_BY_SIZE.items() for name in names.split()}
SMALL_SETTINGS |= {"is_decoder": True, "is_encoder_decoder": False, "use_mamba_kernels": False}
# What else it takes for the sizes of these to agree.
HYBRID_LAYER_TYPES = ["linear_attention", "hybrid"] * 2
ROPE = {"rope_type": "default", "rope_theta": 1e4}
CONFIG_OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "xlm": {"causal": True},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "blt_local_encoder": {"hidden_size_global": 32},
    "blt_local_decoder": {"hidden_size_global": 32},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "qwen4_exp_text": {"indexer_head_dim": 8, "indexer_budget": 64}
    | {f"indexer_{n}": 1 for n in ("n_heads", "kv_heads", "compress_ratio")},
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [16, 16]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": HYBRID_LAYER_TYPES, "attention_hidden_size": 64},
    "zamba2": {
        "layers_block_type": HYBRID_LAYER_TYPES,
        "hybrid_layer_ids": [1, 3],
        "attention_hidden_size": 64,
    },
    "zaya": {"num_experts_per_tok": 1},
}
PROMPTS = ["Monday", "one, two, three, four, five", "January, February,"]
NEW_TOKENS = 4


def build_small_settings(config):
    """Settings for a small one like it."""
    settings = {name: SMALL_SETTINGS[name] for name in vars(config) if name in SMALL_SETTINGS}
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            settings[name] = build_small_settings(inner) | {"model_type": inner.model_type}
    return settings | CONFIG_OVERRIDES.get(config.model_type, {})


def build_model(architecture, folder):
    kind = transformers.CONFIG_MAPPING[architecture]
    config = kind(**build_small_settings(kind()))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert size < MAX_PARAMETERS, f"{size:,} parameters"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    # Large enough that a wrong mask or position shows.
    for weight in model.parameters():
        if weight.ndim == 2 and weight.is_floating_point():
            torch.nn.init.normal_(weight, std=0.2)
    compute_reference_logprobs(model, [1, 2, 3])
    model.save_pretrained(folder)
    model_builders.build_tokenizer().save_pretrained(folder)
    return model


@torch.no_grad()
def compute_reference_logprobs(model, ids):
    """The log-probabilities after these tokens, with no cache, batch or mask."""
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits
    return logits[0, -1].float().log_softmax(0)


def check_generation(model, folder):
    words = model_builders.build_tokenizer()
    responses = open_model(folder).generate(PROMPTS, Decoding(NEW_TOKENS))
    for prompt, response in zip(PROMPTS, responses, strict=True):
        ids = words(prompt).input_ids
        if model.config.model_type == "xlnet":  # it writes by filling a place that is added
            options = {"max_new_tokens": NEW_TOKENS, "use_mems": False}
            ids = model.generate(torch.tensor([ids]), **options)[0]
        else:
            for _ in range(NEW_TOKENS):
                ids += [int(compute_reference_logprobs(model, ids).argmax())] if ids[-1] else []
        expected = words.decode(ids, skip_special_tokens=True)[len(prompt) :]
        assert response.text == expected, f"{response.text!r}, not {expected!r}"


def check_scoring(model, folder):
    opened = open_model(folder)
    if Capability.SCORE not in opened.detect_capabilities():
        raise BadInput(f"It cannot {Capability.SCORE}.")
    for text, steps in zip(
        PROMPTS, opened.score_tokens([ScoringRequest(p, 0) for p in PROMPTS]), strict=True
    ):
        ids = model_builders.build_tokenizer()(text).input_ids
        expected = [
            compute_reference_logprobs(model, ids[:n])[ids[n]].item() for n in range(1, len(ids))
        ]
        assert np.allclose([step.logprob for step in steps], expected, atol=0.01), "other values"


def build_explainer_check(name):
    def check_explainer(model, folder):
        words = model_builders.build_tokenizer()
        question = ExplainOptions("one, two", template="January, February, {text}")
        source = ModelLoader(folder, ModelCache("cpu"), lambda _: None)
        *_, found = iter_attributions(HuggingFaceModel(source).build_target(question), name)
        ids, scores = words("January, February, one, two").input_ids, [t[2] for t in found.tokens]
        empty = ids[: -len(scores)] + [get_baseline_token_id(words)] * len(scores)
        token = compute_reference_logprobs(model, ids).argmax()
        rows = torch.stack(
            [compute_reference_logprobs(model, ids), compute_reference_logprobs(model, empty)]
        )
        others = rows.index_fill(1, token, -torch.inf).logsumexp(1)
        whole, bare = (rows[:, token] - others).tolist()
        assert abs(found.deletion_outputs[0] - whole) < 0.01, "another output"
        total, remainder = 1 if name == "attention" else whole - bare, found.completeness_error or 0
        assert abs(sum(scores) + remainder - total) < 0.01, "another sum"

    return check_explainer


CHECKS = {"generation": check_generation, "scoring": check_scoring}
CHECKS |= {name: build_explainer_check(name) for name in ("shapley", "ig", "attention")}


def collect_refusals(model, folder):
    """Each check that voirdire refuses, with its reason. One that is wrong, or crashes, raises."""
    refused = {}
    for name, check in CHECKS.items():
        try:
            check(model, str(folder))
        except BadInput as error:
            refused[name] = str(error).replace(str(folder), "it")
        except Exception as error:
            error.add_note(name)
            raise
    return refused
