"""Batch sizes, recovery from failed allocations, and memory accounting on simulated devices."""

from types import SimpleNamespace

import model_builders
import numpy as np
import psutil
import pytest
import torch
from case_builders import open_model

from voirdire.engine.classifiers.encoder import Encoder
from voirdire.engine.core.errors import VoirdireError
from voirdire.engine.core.progress import run_to_completion
from voirdire.engine.models.local import batching
from voirdire.engine.models.local.loader import ModelLoader
from voirdire.engine.models.local.model_cache import ModelCache
from voirdire.engine.models.protocol import ScoringRequest, TokenPosition
from voirdire.engine.records import Decoding

GB = 10**9
TEXTS = ["one, two, three, four, five", "Monday, Tuesday", "She flew from London to", "May, June"]
ALLOCATION_ERRORS = [
    torch.OutOfMemoryError("CUDA out of memory."),
    RuntimeError("MPS backend out of memory (MPS allocated: 17 GB)"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory"),
]


def run_model(model):
    """Sampled texts, and log-probabilities from both `read` and `predict`."""
    steps = model.score_tokens([ScoringRequest(text, 0) for text in TEXTS])
    places = [TokenPosition(TEXTS[0], step.start) for step in steps[0]]
    logprobs = [step.logprob for row in steps for step in row]
    logprobs += model.compute_logprobs(places, np.arange(3)).flatten().tolist()
    return [response.text for response in model.generate(TEXTS, Decoding(4, 1.0))], logprobs


def observe_logits(model, callback):
    """Call `callback` with the number of rows of logits that each forward pass computes."""
    network = model.load_engine()
    assert network._supports_batching and network._supports_batched_scoring
    head = network.model.get_output_embeddings()
    head.register_forward_hook(lambda _, inputs, logits: callback(logits.shape[:-1].numel()))


def simulate_gpus(monkeypatch, free_gb, reserved_gb=0, is_integrated=False):
    """A GPU whose entry in `free_gb` is None fails when it is queried."""

    def get_memory_info(gpu):
        if free_gb[gpu] is None:
            raise RuntimeError("CUDA error: device is busy or unavailable")
        return free_gb[gpu] * GB, 0

    for name, function in {
        "is_available": lambda: True,
        "device_count": lambda: len(free_gb),
        "mem_get_info": get_memory_info,
        "memory_reserved": lambda gpu: (reserved_gb + 1) * GB,
        "memory_allocated": lambda gpu: GB,
        "get_device_properties": lambda gpu: SimpleNamespace(is_integrated=is_integrated),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)


@pytest.fixture
def main_memory(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=20 * GB))


def test_batch_size_is_bounded_by_the_vocabulary(tiny_models, monkeypatch):
    texts, logprobs = run_model(open_model(tiny_models[0]))
    monkeypatch.setattr(batching, "MAX_LOGIT_COUNT", 3 * model_builders.VOCABULARY_SIZE)
    model, row_counts = open_model(tiny_models[0]), []
    observe_logits(model, row_counts.append)
    assert run_model(model) == (texts, pytest.approx(logprobs, abs=0.02))
    assert max(row_counts) == 3


@pytest.mark.parametrize("error", ALLOCATION_ERRORS, ids=["cuda", "mps", "cpu"])
def test_batch_that_runs_out_of_memory_is_split(tiny_models, error):
    def fail_above_two_rows(row_count):
        if row_count > 2:
            raise error

    model = open_model(tiny_models[0])
    texts, logprobs = run_model(model)
    observe_logits(model, fail_above_two_rows)
    assert run_model(model) == (texts, pytest.approx(logprobs, abs=0.02))


def test_other_models_are_released_before_giving_up(tiny_models):
    def fail(row_count):
        raise ALLOCATION_ERRORS[0]

    memory, events = ModelCache("cpu"), []
    other = open_model(tiny_models[1], events.append, memory)
    other.load_engine()
    observe_logits(model := open_model(tiny_models[0], memory=memory), fail)
    with pytest.raises(VoirdireError, match=f"{model.name} ran out of memory.*memory_gb"):
        model.score_tokens([ScoringRequest(TEXTS[0], 0)])
    other.load_engine()
    assert len(events) == 2


def test_failed_allocation_does_not_disable_batching(tiny_models, monkeypatch):
    network = open_model(tiny_models[0]).load_engine()
    compute_logits, errors = network._compute_logits_at, [ALLOCATION_ERRORS[1]]

    def fail_once(*arguments):
        if errors:
            raise errors.pop()
        return compute_logits(*arguments)

    monkeypatch.setattr(network, "_compute_logits_at", fail_once)
    network.score_tokens([ScoringRequest(TEXTS[0], 0)])
    assert network._supports_batched_scoring and not errors


def test_load_that_runs_out_of_memory_releases_other_models():
    memory, outcomes = ModelCache("cpu"), [torch.nn.Identity(), ALLOCATION_ERRORS[0]]
    memory.get_or_load("other", torch.nn.Identity)

    def load():
        if isinstance(outcome := outcomes.pop(), Exception):
            raise outcome
        return outcome

    assert isinstance(memory.load_within_budget(1, load), torch.nn.Identity)
    assert memory.get_or_load("other", lambda: "reloaded") == "reloaded"


def test_encoder_inputs_go_to_the_device_of_its_weights(tiny_encoder):
    encoder = Encoder(tiny_encoder, ModelCache("cpu"), lambda _: None)
    expected = run_to_completion(encoder.compute_features(TEXTS))
    encoder.model_cache.device = torch.device("meta")
    assert np.array_equal(run_to_completion(encoder.compute_features(TEXTS)), expected)


def test_random_head_is_drawn_on_the_cpu(tiny_encoder, monkeypatch):
    memory, devices = ModelCache("cpu"), []
    monkeypatch.setattr(memory, "plan_placement", lambda size: {"device_map": {"": "meta"}})
    monkeypatch.setattr(
        "voirdire.engine.models.local.weight_keys.validate_keys",
        lambda network, *_: devices.append(network.device.type),
    )
    source = ModelLoader(tiny_encoder, memory, lambda _: None)
    network = source.load_network("AutoModelForCausalLM", require_head=False)
    assert (devices, network.device.type) == (["cpu"], "meta")


def test_mps_has_no_separate_cpu_budget_and_its_cache_is_emptied(monkeypatch, main_memory):
    memory, calls = ModelCache(), []
    memory.device = torch.device("mps")
    assert memory.plan_placement(28 * GB)["max_memory"] == {"mps": 17 * GB}
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: calls.append("mps"))
    memory.get_or_load("model", object)
    memory.release("model")
    assert calls == ["mps"]


def test_integrated_gpu_counts_main_memory_once(monkeypatch, main_memory):
    simulate_gpus(monkeypatch, [2], is_integrated=True)
    assert ModelCache("cuda").plan_placement(16 * GB) == {"device_map": {"": 0}}
    assert ModelCache("cuda").plan_placement(28 * GB)["max_memory"] == {0: 17 * GB}


def test_busy_gpu_is_skipped(monkeypatch):
    simulate_gpus(monkeypatch, [None, 24])
    assert ModelCache("cuda").plan_placement(16 * GB) == {"device_map": {"": 1}}
    simulate_gpus(monkeypatch, [None, None])
    with pytest.raises(VoirdireError, match="--device cpu"):
        ModelCache("cuda").plan_placement(GB)


def test_budget_is_not_divided_among_gpus(monkeypatch, main_memory):
    simulate_gpus(monkeypatch, [24, 24])
    assert ModelCache("cuda", 20).plan_placement(16 * GB) == {"device_map": {"": 0}}
    limits = ModelCache("cuda", 30).plan_placement(40 * GB)["max_memory"]
    assert (limits[0] + limits[1], limits["cpu"]) == (30 * GB, 12 * GB)


def test_memory_reserved_by_torch_counts_as_free(monkeypatch):
    simulate_gpus(monkeypatch, [4], reserved_gb=16)
    assert ModelCache("cuda").plan_placement(16 * GB) == {"device_map": {"": 0}}
