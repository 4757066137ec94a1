"""`voirdire explain`, on several texts and by several explainers."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import peft
import pytest
import transformers

from voirdire.engine.records import Attribution


@pytest.fixture
def explain(cli, tiny_models):
    return lambda *options: cli("explain", "--model", tiny_models[0], *options)


def test_a_file_of_texts_takes_one_load_and_gives_what_each_gives_alone(explain, tmp_path):
    (file := tmp_path / "texts.csv").write_text("Query;Text\nno;one two\n\nno;May, June\n")
    result = explain("--texts", file, "--explainer=ig,attention", "--json")
    pairs = [(text, name) for text in ("one two", "May, June") for name in ("ig", "attention")]
    assert result.json == [explain("--text", t, "--explainer", n, "--json").json for t, n in pairs]
    assert result.err.count("Loading /") == 1
    assert explain("--texts", file, "--explainer=attention").out.count("attention · ") == 2


def test_the_page_keeps_text_as_text(explain):
    page = explain("--text", "<b>one", "--explainer=shapley,ig", "--format=html").out
    assert page.count("&lt;") == 2 and "<b>one" not in page


@pytest.mark.parametrize("names", ["", "ig,nothing"])
def test_an_unknown_explainer_is_refused_before_any_load(explain, names):
    result = explain("--text", "one", "--explainer", names)
    assert (result.status, "Loading" in result.err) == (2, False)


@pytest.mark.parametrize(
    ("scores", "masked", "fails"),
    [
        ((1, 1), (0.33, 0.2, 0.81), True),
        ((1, 1), (0.33, 0.35, 0.1), False),
        ((1, -1), (0.33, 0.2, 0.81), False),
        ((1, 1), (), False),
    ],
)
def test_it_says_when_masking_its_support_raises_the_score(scores, masked, fails):
    tokens = tuple((n, n + 1, score, 0.0) for n, score in enumerate(scores))
    warning = Attribution("ab", "x", tokens, 2, deletion_outputs=masked).warning
    assert ("top 2 raises the score from 0.33 to 0.81" in warning, bool(warning)) == (fails, fails)


def test_no_library_prints_anything(tiny_models, tmp_path):
    """peft warns about an update to a tied layer, and accelerate logs that it has offloaded."""
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_models[0])
    with warnings.catch_warnings(action="ignore"):
        adapter = peft.get_peft_model(base, peft.LoraConfig(target_modules=["c_attn", "lm_head"]))
        adapter.save_pretrained(tmp_path)
    script = (
        "import sys; from voirdire.sessions import api; api.explain(sys.argv[1], 'one');"
        "from case_builders import ModelCache, open_model;"
        "open_model(sys.argv[1], memory=ModelCache('cpu', 1e-4, 'float32')).load_engine()"
    )
    environment = {k: v for k, v in os.environ.items() if "VERBOSITY" not in k and "BARS" not in k}
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])
    line = [sys.executable, "-P", "-c", script, tmp_path]
    assert subprocess.run(line, capture_output=True, check=True, env=environment).stderr == b""
