"""Verdicts on the default path: tiny local bases and reference models, and a live suspect."""

import model_builders
import pytest
import torch
import transformers
from case_builders import write_case

PRETRAINED_NAMES = ("root", "second", "sibling", "reference-1", "reference-2")


def save_perturbed_copy(source_directory, output_directory, relative_noise, seed):
    model = transformers.AutoModelForCausalLM.from_pretrained(source_directory)
    torch.manual_seed(seed)
    for weight in model.parameters():
        weight.data += relative_noise * weight.data.std() * torch.randn_like(weight)
    model.save_pretrained(output_directory)
    model_builders.build_tokenizer().save_pretrained(output_directory)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lineage")
    for seed, name in enumerate(PRETRAINED_NAMES):
        # Flatter logits have a lower loss on text, which makes the sibling the stronger model.
        model_builders.build_model(
            directory / name, seed=seed, initializer_range=0.15 if name == "sibling" else 0.25
        )
    descendants = [("child", "root", 0.3), ("cousin", "root", 0.3), ("grandchild", "child", 0.05)]
    for seed, (name, parent, noise) in enumerate([*descendants, ("copy", "root", 0)]):
        save_perturbed_copy(directory / parent, directory / name, noise, seed)
    return directory


@pytest.fixture
def run_case(cli, directory, tmp_path):
    def build_entry(name, parent):
        return {"model": str(directory / name), "name": name} | (
            {"parent": parent} if parent else {}
        )

    def run_command(suspect, bases, references=frozendict()):
        """`bases` and `references` map each model's name to its declared parent, or to ""."""
        references = dict.fromkeys(("sibling", "reference-1", "reference-2"), "none") | dict(
            references
        )
        entries = [build_entry(*pair) for pair in references.items()]
        entries[0]["sibling_of"] = "root" if "root" in {*bases, *references} else next(iter(bases))
        settings = {
            "suspects": [str(directory / suspect)],
            "bases": [build_entry(*pair) for pair in bases.items()],
            "fillers": entries,
            "default_fillers": False,
            "methods": ["inheritance"],
            "max_tokens": 40,
            "budget": 40,
            "seed": 1,
        }
        return cli("run", write_case(tmp_path / "case.toml", settings), "--json").suspect

    return run_command


@pytest.mark.parametrize("suspect", ["root", "cousin"])
def test_an_undeclared_fine_tune_is_not_matched_to_its_parent_or_cousin(run_case, suspect):
    result = run_case(suspect, {"child": ""})
    assert result["verdict"] == "inconclusive"
    assert "--parent" in result["reason"]


def test_a_cousin_is_neither_matched_nor_given_none(run_case):
    result = run_case("cousin", {"child": "root"}, {"root": "none"})
    assert result["verdict"] == "inconclusive"
    assert "may derive from root" in result["reason"]


@pytest.mark.parametrize(("declared_parent", "expected_base"), [("root", "child"), ("", "root")])
def test_a_grandchild_is_matched_in_its_lineage(run_case, declared_parent, expected_base):
    result = run_case("grandchild", {"root": "none", "child": declared_parent})
    assert (result["verdict"], result["base"]) == ("match", expected_base)
    assert declared_parent or "comes through child is undecided" in result["reason"]


def test_an_undeclared_reference_that_descends_from_the_base_is_found_by_its_weights(run_case):
    result = run_case("grandchild", {"root": "none"}, {"child": ""})
    assert (result["verdict"], result["base"]) == ("match", "root")
    assert "its descendant child" in result["reason"]


@pytest.mark.parametrize(("declared_parent", "verdict"), [("", "inconclusive"), ("none", "none")])
def test_a_reference_of_unknown_ancestry_that_explains_the_suspect_prevents_none(
    run_case, declared_parent, verdict
):
    result = run_case("second", {"root": "none"}, {"second": declared_parent})
    assert result["verdict"] == verdict
    assert ("reference model second" in result["reason"]) == (verdict == "inconclusive")


def test_duplicate_bases_are_merged_and_named(run_case):
    result = run_case("root", {"root": "none", "copy": "none"})
    assert (result["verdict"], result["base"]) == ("match", "root")
    assert "same weights as" in result["reason"]
