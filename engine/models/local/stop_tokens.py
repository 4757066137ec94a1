"""Find every token that ends a model's turn. Any one of a checkpoint's files may omit some."""

from typing import Any

lazy import jinja2

from voirdire.engine.models.local.tokenizer_files import get_special_token_ids

SAMPLE_RESPONSE = "Seventeen."
SAMPLE_CONVERSATION = (
    {"role": "user", "content": "Pick a number."},
    {"role": "assistant", "content": SAMPLE_RESPONSE},
    {"role": "user", "content": "Thanks."},
)


def find_stop_token_ids(tokenizer: Any, config: Any, *generation_configs: Any) -> list[int]:
    stop_ids = {*_list_eos_ids(source) for source in (tokenizer, *generation_configs)}
    # config.json often keeps its class's default, which may be an ordinary token here.
    config_ids = {*_list_eos_ids(config), *_list_eos_ids(config.get_text_config())}
    stop_ids |= config_ids & get_special_token_ids(tokenizer)
    return sorted(stop_ids | _find_turn_terminator(tokenizer))


def _list_eos_ids(source: Any) -> list[int]:
    eos_ids = getattr(source, "eos_token_id", None)
    return [eos_ids] if isinstance(eos_ids, int) else list(eos_ids or [])


def _find_turn_terminator(tokenizer: Any) -> set[int]:
    """The added token, if any, that the chat template writes directly after a response.

    A final response is tried first: gpt-oss ends earlier ones with the token that also ends its
    reasoning. GLM writes nothing after a final response, and stops at the next turn's role.
    """
    for message_count in (2, 3) if tokenizer.chat_template else ():
        try:
            text = tokenizer.apply_chat_template(
                list(SAMPLE_CONVERSATION[:message_count]), tokenize=False
            )
        except (
            jinja2.TemplateError,
            TypeError,
            ValueError,
        ):  # reported if a query needs the template
            break
        if suffix := text.partition(SAMPLE_RESPONSE)[2].lstrip():
            added_tokens = tokenizer.get_added_vocab()
            terminator = max(filter(suffix.startswith, added_tokens), key=len, default=None)
            return {added_tokens[terminator]} if terminator else set()
    return set()
