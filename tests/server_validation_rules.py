"""What each real server takes and how it says no, so that the mock can be as strict as it is."""

from typing import NamedTuple

COMMON_FIELDS = "model prompt messages temperature max_tokens top_p stream"
PENALTY_FIELDS = "presence_penalty frequency_penalty"
LOGPROB_FIELDS = "logprobs top_logprobs"
OPENAI_FIELDS = (
    f"{COMMON_FIELDS} {PENALTY_FIELDS} {LOGPROB_FIELDS} seed max_completion_tokens reasoning_effort"
)
INFERENCE_ENGINE_FIELDS = (
    f"{OPENAI_FIELDS} top_k min_p repetition_penalty echo continue_final_message"
)


class ServerRules(NamedTuple):
    prefix: str
    fields: str
    owner: str = "system"
    header: str = "Authorization"
    completions: bool = True


SERVER_RULES = {
    "openai": ServerRules("/v1", OPENAI_FIELDS),
    "azure": ServerRules("/openai/v1", OPENAI_FIELDS, header="api-key", completions=False),
    "gemini-openai": ServerRules(
        "/v1beta/openai", f"{COMMON_FIELDS} reasoning_effort", completions=False
    ),
    "mistral": ServerRules(
        "/v1",
        f"{COMMON_FIELDS} {PENALTY_FIELDS} {LOGPROB_FIELDS} top_k random_seed reasoning_effort",
        "mistralai",
        completions=False,
    ),
    "deepseek": ServerRules(
        "/beta", f"{COMMON_FIELDS} {PENALTY_FIELDS} {LOGPROB_FIELDS} thinking", "deepseek"
    ),
    "together": ServerRules(
        "/v1", f"{COMMON_FIELDS} {PENALTY_FIELDS} seed top_k repetition_penalty logprobs reasoning"
    ),
    "fireworks": ServerRules(
        "/inference/v1", f"{OPENAI_FIELDS} top_k repetition_penalty echo", "fireworks"
    ),
    "openrouter": ServerRules(
        "/api/v1", f"{OPENAI_FIELDS} top_k reasoning provider plugins", completions=False
    ),
    "vllm": ServerRules(
        "/v1", f"{INFERENCE_ENGINE_FIELDS} chat_template_kwargs add_generation_prompt", "vllm"
    ),
    "sglang": ServerRules("/v1", INFERENCE_ENGINE_FIELDS, "sglang"),
    "llamacpp": ServerRules(
        "/v1",
        f"{OPENAI_FIELDS} top_k min_p repeat_penalty dry_multiplier xtc_probability mirostat "
        "cache_prompt chat_template_kwargs",
        "llamacpp",
    ),
    "anthropic": ServerRules(
        "/v1",
        "model max_tokens messages system temperature top_k thinking stream",
        header="x-api-key",
    ),
    "gemini": ServerRules(
        "/v1beta", "contents systemInstruction generationConfig", header="x-goog-api-key"
    ),
}


def find_rejection(kind, path, body):
    """The status and the reply with which that server would turn the request down, if it would."""
    if not (server := SERVER_RULES.get(kind)):
        return None
    raw = path.endswith("/completions") and "/chat/" not in path
    if not path.startswith(server.prefix) or (raw and not server.completions):
        return 404, {"error": {"message": "no such route"}}
    for field in body.keys() - set(server.fields.split()):
        if kind == "mistral":
            fault = {"type": "extra_forbidden", "loc": ["body", field]}
            return 422, {"object": "error", "message": {"detail": [fault]}}
        if kind == "gemini-openai":
            return 400, [{"error": {"code": 400, "message": f'Unknown name "{field}"'}}]
        return 400, {"error": {"message": f"Unrecognized request argument supplied: {field}"}}
    if kind == "sglang" and body.get("top_k") == 0:
        return 400, {"error": {"message": "top_k must be -1 or at least 1"}}
    if kind == "anthropic" and body.get("temperature", 0) > 1:
        return 400, {
            "error": {"type": "invalid_request_error", "message": "temperature: range 0..1"}
        }
    return None


def build_model_listing(kind, path, names):
    if kind == "ollama":
        return {"/api/tags": {"models": [{"name": name} for name in names]}}.get(path)
    if kind == "tgi":
        return {"/info": {"model_id": "tgi"}}.get(path)
    if not (server := SERVER_RULES.get(kind)) or path not in (
        f"{server.prefix}/models",
        "/v1/models",
    ):
        return None
    if kind == "gemini":
        return (
            {"models": [{"name": f"models/{name}"} for name in names]} if "beta" in path else None
        )
    own = {"type": "model", "display_name": "A"} if kind == "anthropic" else {}
    own |= {"supported_parameters": []} if kind == "openrouter" else {}
    return {"data": [{"id": name, "owned_by": server.owner} | own for name in names]}
