import pytest

from voirdire.engine.case.presets import load_preset
from voirdire.engine.case.schema import build_case, read_settings
from voirdire.engine.core.errors import BadInput


def parse_case(tmp_path, text):
    (tmp_path / "audit.toml").write_text(text)
    return build_case(read_settings(tmp_path / "audit.toml"))


def test_a_case_file_takes_any_letter_case_and_paths_beside_it(tmp_path):
    (tmp_path / "mine").mkdir()
    case = parse_case(tmp_path, '\ufeffBases = "mine"\nMax-Tokens = 8\nqueries = "q.txt"')
    assert (case.title, case.max_tokens) == ("audit", 8)
    assert (case.bases[0].label, case.bases[0].model) == ("mine", str(tmp_path / "mine"))
    assert case.query_files == (str(tmp_path / "q.txt"),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bases = [", "not valid TOML"),
        ("budget = 5", "lineup is empty"),
        ('bases = "a"\nbudgt = 5', "budgt"),
        ('bases = "a"\nbudget = 0', "budget"),
        ('bases = "a"\nmethods = "rouge"', "rouge"),
        ('bases = "gopher:a@http://h"', "Unknown dialect"),
        ("bases = [{name = 'a'}]", "model"),
    ],
)
def test_a_bad_case_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        parse_case(tmp_path, text)


def test_the_papers_lineup_ships():
    assert len(build_case(load_preset("mlmac")).bases) == 12


@pytest.mark.parametrize("line", ["k{} = 1", "[k{}]", "x = {{k{} = 1}}"])
@pytest.mark.parametrize("part", [".a", ' . "a\\""', ".'a'"])
def test_a_long_dotted_key_is_refused_before_it_is_parsed(tmp_path, line, part):
    with pytest.raises(BadInput, match="dotted key"):
        parse_case(tmp_path, line.format(part * 900))
