import getpass
import hashlib
import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from case_builders import build_endpoint_entry, build_fake_case, write_case
from fake_models import FakeModel

ATTACK = '</code><script>alert(1)</script><img src=x onerror="alert(1)">\ud800'
SEED = 918273645


class TagCollector(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names, self.attributes = set(), set()
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.names.add(tag)
        self.attributes.update(dict(attributes))


@pytest.fixture
def sessions(cli, server, tmp_path):
    server.models["acme"] = lambda prompt: FakeModel("elm")(prompt) + ATTACK
    suspect = build_endpoint_entry(server, "acme") | {"name": "<script>acme"}
    case = write_case(tmp_path / "c.toml", build_fake_case(server, [suspect], ["elm"], seed=SEED))
    return [cli("run", case, "--json").json["session"] for _ in range(2)]


def test_the_report_is_inert_whole_and_names_other_attempts(cli, sessions):
    page = cli("export", sessions[1], "--format", "html").out
    tags = TagCollector(page)
    assert not tags.names & {"script", "img", "link"}
    assert not tags.attributes & {"src", "href", "onerror"}
    assert "polyline" in tags.names
    assert "&lt;script&gt;alert(1)" in page
    front = page.partition("</section>")[0]
    assert "appears to derive from elm" in front
    assert all(text in front for text in (f"run by {getpass.getuser()}, from 20", "vllm:acme@http"))
    assert "The server's reply" in page
    assert f"session {sessions[0]}: match elm" in page


def test_no_export_has_the_seed_and_a_redacted_one_has_no_secret_query(cli, sessions):
    exchanges = cli("export", sessions[0]).json["exchanges"]
    secret = [exchange["prompt"] for exchange in exchanges if exchange["kind"] == "inheritance"]
    for form in ("json", "csv", "html", "session"):
        plain, redacted = (
            cli("export", sessions[0], "--format", form, *more).out for more in ([], ["--redact"])
        )
        assert str(SEED) not in plain + redacted
        assert secret
        assert all(prompt in plain and prompt not in redacted for prompt in secret)


def test_a_session_file_opens_whole_and_is_never_run(cli, server, sessions, tmp_path):
    path = tmp_path / "for-you.session"
    path.write_text(cli("export", sessions[0], "--format", "session").out)
    assert cli("export", path).json == cli("export", sessions[0]).json | {"imported": True}
    assert "imported from a file" in cli("export", path, "--format", "html").out
    assert "imported from a file" not in cli("export", sessions[0], "--format", "html").out
    edited = json.loads(path.read_text())
    (private := tmp_path / "private.txt").write_text("the spare key")
    edited["case"]["queries"] = [str(private)]
    path.write_text(json.dumps(edited))
    server.requests.clear()
    commands = ("export", "evaluate", "verify", "resume", "faithfulness")
    assert [cli(command, path).status for command in commands] == [0, 2, 4, 2, 2]
    assert server.requests == []
    cli("verify", path, "--contact-servers", "--send-files")
    assert server.requests
    assert "spare key" not in json.dumps([request.body for request in server.requests])
    edited["case"]["bases"] *= 2
    path.write_text(json.dumps(edited))
    assert "is not a session file" in cli("export", path).err


def test_the_report_names_a_file_from_which_the_verdict_is_recomputed(
    cli, server, sessions, tmp_path
):
    (path := tmp_path / "it.session").write_text(cli("export", sessions[0], "--format=session").out)
    assert (
        hashlib.sha256(path.read_bytes()).hexdigest()
        in cli("export", sessions[0], "--format=html").out
    )
    stored, server.requests = cli("export", sessions[0]).json, []
    assert stored["started"] <= stored["exchanges"][0]["time"] <= stored["finished"]
    again = cli("verify", sessions[0], "--json")
    assert (again.status, again.suspect["findings"]) == (0, stored["suspects"][0]["findings"])
    assert "acme" not in {request.body["model"] for request in server.requests}
    path.write_text(path.read_text().replace('"verdict":"match"', '"verdict":"none"'))
    assert cli("verify", path, "--contact-servers").status == 3


@pytest.mark.parametrize(
    ("method", "claims"),
    [
        (
            "inheritance",
            ["That is {right} of {present},", "`match` in {false} of {withheld} trials"],
        ),
        ("inheritance from a log", ["parent, {parents} in all | {present} | {right}, after"]),
        ("phrasing", ["| all 9 | {right} of {present} | {false} of {withheld} |"]),
    ],
)
def test_the_reports_error_counts_are_the_documented_ones(method, claims):
    root = Path(__file__).parents[3]
    figures = json.loads((root / "sessions/export/benchmark_error_rates.json").read_text())[method]
    documented = " ".join((root / "docs/benchmarks.md").read_text().split())
    for claim in claims:
        assert claim.format(**figures) in documented


def test_the_report_gives_the_observed_counts_and_the_rate_over_all_suspects(cli):
    page = cli("export", "practice", "--format", "html").out
    figures = json.loads(
        (Path(__file__).parents[3] / "sessions/export/benchmark_error_rates.json").read_text()
    )
    for claim in ("the parent in {right} of {present} trials", "a match in {false} of {withheld}."):
        assert claim.format(**figures["inheritance"]) in page
    assert "with the 3 suspects here, the chance of at least one false match is up to 3 in" in page


def test_a_session_file_with_a_score_for_no_exchange_is_refused(cli, tmp_path):
    whole = json.loads(cli("export", "practice", "--format=session").out)
    next(event for event in whole["events"] if event["event"] == "scored")["number"] = -1
    (tmp_path / "odd.session").write_text(json.dumps(whole))
    result = cli("export", tmp_path / "odd.session", "--format=html")
    assert result.status == 2 and "not a session file" in result.err
