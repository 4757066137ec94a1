"""A query on which the server fails may be billed, so it is counted and not sent again."""

from collections import Counter
from contextlib import closing

import pytest
from case_builders import build_endpoint_entry, build_fake_case, open_model, write_case
from fake_models import FakeModel
from mock_server import MockServer, respond_with

from voirdire.engine.models.remote.capability_probe import CAPABILITY_PROBES
from voirdire.engine.runner.query_dispatcher import MAX_CONSECUTIVE_SERVER_ERRORS

INTERNAL_ERROR = respond_with(500, {"error": "failed to parse the output"})


@pytest.fixture
def vendor():
    with closing(MockServer(child=FakeModel("elm", drift=0.2))) as mock:
        mock.logprobs = True
        yield mock


@pytest.fixture
def run_case(cli, server, vendor, tmp_path):
    def run_session(**settings):
        case = build_fake_case(server, [build_endpoint_entry(vendor, "child")], **settings)
        return cli("run", write_case(tmp_path / "case.toml", case), "--json")

    return run_session


def count_prompts(vendor):
    return Counter(request.body["prompt"] for request in vendor.requests)


def fail_requests(vendor, should_fail):
    """Make `vendor` answer 500 to each request whose body satisfies `should_fail`."""
    vendor.should_reject, vendor.rejection_status = should_fail, 500


@pytest.mark.parametrize("methods", [["inheritance"], ["bleu"]])
@pytest.mark.parametrize(
    "fault",
    [
        INTERNAL_ERROR,
        respond_with(502, b"Bad gateway"),
        respond_with(200, {"error": "generation failed"}),
    ],
)
def test_a_failed_query_is_counted_once_and_never_drawn_again(
    run_case, cli, vendor, methods, fault
):
    vendor.faults += [None, None, fault]
    vendor.fault = respond_with(503, {"error": "down"})
    first = run_case(methods=methods, budget=30)
    assert (first.status, first.suspect["queries"], first.suspect["spent"]) == (1, 2, 3)
    billed_prompts = count_prompts(vendor)
    (failed_prompt,) = (prompt for prompt, count in billed_prompts.items() if count == 1)
    vendor.fault, vendor.requests = None, []
    resumed = cli("resume", first.json["session"], "--json")
    assert resumed.status == 0
    assert failed_prompt not in count_prompts(vendor)
    assert resumed.suspect["spent"] == resumed.suspect["queries"] + 1 == len(vendor.requests) + 3


def test_a_suspect_that_fails_on_several_queries_reaches_its_verdict(run_case, vendor):
    vendor.faults += [None, None, *[INTERNAL_ERROR] * 4]
    result = run_case(methods=["inheritance"])
    assert (result.status, result.suspect["base"]) == (0, "elm")
    assert result.suspect["spent"] == len(vendor.requests) == result.suspect["queries"] + 4
    assert [count for count in count_prompts(vendor).values() if count > 1] == [2]  # the check
    assert vendor.requests[-1].body["logprobs"] == 20


def test_an_outage_of_server_errors_spends_one_batch_and_a_few_single_queries(run_case, vendor):
    vendor.faults += [None, None]
    vendor.fault = INTERNAL_ERROR
    result = run_case(methods=["bleu"])
    assert result.status == 1
    batch_size = 8
    expected_count = 2 + batch_size + MAX_CONSECUTIVE_SERVER_ERRORS - 1
    assert result.suspect["spent"] == len(vendor.requests) == expected_count


@pytest.mark.parametrize(
    "should_fail",
    [lambda body: body["prompt"] == CAPABILITY_PROBES[0].prompt, lambda body: "logprobs" in body],
)
def test_the_connection_check_avoids_what_the_server_fails_on(run_case, vendor, should_fail):
    fail_requests(vendor, should_fail)
    result = run_case(methods=["inheritance"])
    assert (result.status, result.suspect["base"]) == (0, "elm")
    assert not result.suspect["route"]["samples"]
    assert 1 <= result.suspect["spent"] - result.suspect["queries"] <= 2


def test_one_server_error_in_the_connection_check_turns_nothing_off(run_case, vendor):
    vendor.faults += [None, INTERNAL_ERROR]
    assert run_case(methods=["inheritance"]).suspect["route"]["logprobs"]


def test_a_base_is_asked_again_since_it_has_no_budget(server):
    server.faults += [INTERNAL_ERROR] * 4
    assert open_model(server.format_address()).endpoint_capabilities.continues
