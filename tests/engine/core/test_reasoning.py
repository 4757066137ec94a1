import pytest
from hypothesis import given
from hypothesis import strategies as st

from voirdire.engine.core.reasoning import ReasoningTracker, split_reasoning
from voirdire.engine.records import Decoding, Response

REASONING, ANSWER = "The user asks about rain.", "Take an umbrella."
HARMONY_FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
FORMATS = [
    "<think>\n{}\n</think>\n\n{}",
    "{}</think>{}",
    "<think>{}</think>\n<answer>\n{}\n</answer>",
    "<think>{}</think><response>{}</response>",
    "[THINK]{}[/THINK]{}",
    "<|channel>thought\n{}<channel|>{}",
    "<unused94>thought\n{}<unused95>{}",
    "◁think▷{}◁/think▷{}",
    "<seed:think>{}</seed:think>{}",
    "<|START_THINKING|>{}<|END_THINKING|><|START_RESPONSE|>{}<|END_RESPONSE|>",
    "<|inner_prefix|>{}<|inner_suffix|>{}",
    "<|begin_of_thought|>{}<|end_of_thought|>\n\n<|begin_of_solution|>{}<|end_of_solution|>",
    "{}\n</thought>\n\n{}",
    "Here are my reasoning steps:\n{}\n[BEGIN FINAL RESPONSE]\n{}\n[END FINAL RESPONSE]",
    "Here is my thought process:\n{}\nHere is my response:\n{}",
    "<thinking>{}</thinking>{}",
    "<|channel|>analysis<|message|>{}" + HARMONY_FINAL + "{}",
    "<|start|>assistant<|channel|>analysis<|message|>{}" + HARMONY_FINAL + "{}<|return|>",
    "<|channel|>commentary to=f <|constrain|>json<|message|>{}<|call|>" + HARMONY_FINAL + "{}",
    "{}" + HARMONY_FINAL + "{}",
    "analysis{}assistantfinal{}",
]


@pytest.mark.parametrize("template", FORMATS)
def test_reasoning_is_separated_from_the_answer(template):
    response = ReasoningTracker().separate_reasoning(
        Response(template.format(REASONING, ANSWER)), 0
    )
    assert (response.reasoning.strip(), response.text, response.withheld) == (REASONING, ANSWER, "")


@pytest.mark.parametrize("template", FORMATS)
def test_a_reply_truncated_in_its_reasoning_has_no_answer_and_raises_the_limit(template):
    text, reasoning = template.format(REASONING, ANSWER), ReasoningTracker()
    reasoning.separate_reasoning(Response(text), 0)
    response = reasoning.separate_reasoning(
        Response(text[: text.index(" rain")], finish="length"), 0
    )
    assert (response.text, response.withheld) == ("", "reasoning used up the limit")
    assert reasoning.extend_token_limit(Decoding(8)).max_tokens == 520


def test_no_truncation_of_a_harmony_reply_leaks_into_the_answer():
    text = f"<|channel|>analysis<|message|>{REASONING}{HARMONY_FINAL}{ANSWER}"
    for length in range(len("<|channel|>"), len(text)):
        assert ANSWER.startswith(split_reasoning(text[:length]).answer)


@pytest.mark.parametrize(
    "text", ["<|channel|>final<|message|>{}<|return|>", "<|START_RESPONSE|>{}<|END_RESPONSE|>"]
)
def test_an_answer_without_reasoning_loses_its_special_tokens(text):
    assert split_reasoning(text.format(ANSWER)) == ("", ANSWER, False)


@pytest.mark.parametrize(
    "text",
    [
        "Models write <think> and </think> around their reasoning.",
        "Harmony starts with <|channel|>analysis<|message|> and goes on.",
        "Thanks for the letter. Here is my response: no.",
        "analysis of the data shows",
        "analysisResult = run()",
        "<answer>42</answer>",
        "\n\nIt starts with blank lines.",
    ],
)
def test_an_answer_that_only_resembles_reasoning_is_unchanged(text):
    assert ReasoningTracker().separate_reasoning(Response(text), 0) == Response(text)


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<|channel|>", "<|message|>", "final", "a"]))
)
def test_splitting_adds_no_text(pieces):
    reasoning, answer, _ = split_reasoning(text := "".join(pieces))
    assert len(reasoning) + len(answer) <= len(text)
