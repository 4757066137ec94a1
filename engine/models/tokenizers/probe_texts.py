"""Texts that tokenizers split differently: by their digits, scripts, spaces and symbols."""

from voirdire.engine.models.remote.capability_probe import CAPABILITY_PROBES, PREFILL_PROBE

LINE_START = "Ref"
PROBE_LINES = (
    f"{LINE_START} 4071958263:      東京の倉庫 · доставка завтра · ΔΩ≈7 "
    "🚚\t\tgetUserName(); 2031-11-08",
    f"{LINE_START} 88120475519 서울특별시 강남구; przesyłka żółta 3.14159265 ====> "
    "شكرا جزيلا 90417736 "
    "xmlHttpRequest ก็ได้ 5520138874 naïveté 我们明天见 61803398",
    f"{LINE_START} спасибо большое 7730016 intelligence artificielle 人工智能研究 0x7FFE41 "
    "नमस्ते दुनिया "
    "118276455 Schwierigkeiten ありがとうございます 299792458 cảm ơn 4815162342",
    f"{LINE_START} 中华人民共和国 55510021 self.assertEqual(x_9) ευχαριστώ πολύ 2718281828 "
    "teşekkürler "
    "안녕하세요 6022140 информация 1414213562 תודה רבה 8675309021",
)
# It reads as ordinary text, so that the passive methods can score its answer too.
OPEN_ENDED_PROMPT = (
    f"{PROBE_LINES[0]}\nThat was the whole label. When the parcel came, the old clerk"
)
# Few enough that every tokenizer is cut off within a line.
COPY_TOKEN_LIMIT = 32
# A line is split as it would be after this.
LEFT_CONTEXT = "a\n"
# What a chat template may put before and after a message, since tokens merge across its ends.
TEMPLATE_AFFIXES = (
    ("", ""),
    ("a\n", ""),
    ("a\n", "\n"),
    ("a ", ""),
    ("a ", " ["),
    ("a ", "\n"),
    ("a\n", "\n\n"),
)


def build_copy_prompt(line: str, chat: bool) -> str:
    """A prompt whose answer is the line, or all of it after LINE_START."""
    return (
        f"Repeat this exactly, and nothing else:\n{line}"
        if chat
        else f"{line}\n{line}\n{LINE_START}"
    )


# The prompts that are the same in every session. To change one, record the tokenizers again.
FIXED_PROMPTS = (
    *(check.prompt for check in (*CAPABILITY_PROBES, PREFILL_PROBE)),
    OPEN_ENDED_PROMPT,
    *(build_copy_prompt(line, chat) for line in PROBE_LINES[1:] for chat in (False, True)),
)
