"""Stored names do not depend on Python identifiers, and do not change.

`stored_names.txt` lists the path and default of each field. Add lines for new fields. A changed or
removed line needs a migration, since an unknown key is ignored and a missing one takes its default.
"""

import ast
import inspect
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from voirdire.engine.analysis.evaluation import MethodEvaluation
from voirdire.engine.case.schema import Case, ModelConfig
from voirdire.engine.core.events import Event
from voirdire.engine.core.serialization import encode_json
from voirdire.engine.models import cache
from voirdire.engine.models.catalogue.entries import ModelFamily, _UserCatalogue
from voirdire.engine.models.dialects.profiles import ServerProfile
from voirdire.engine.models.local.loader import ModelLoader
from voirdire.engine.models.tokenizers.signatures import TokenizerSignature
from voirdire.engine.records import Decoding, Response
from voirdire.engine.runner.preflight import SessionCost
from voirdire.engine.study.grid import Cell
from voirdire.engine.study.results import PairedDifference, ResultRow
from voirdire.engine.study.runner import StudyRunner
from voirdire.engine.study.schema import Study, StudyModelConfig, Task
from voirdire.sessions.storage.session_file import SessionSnapshot
from voirdire.sessions.storage.session_store import Session, SessionStore
from voirdire.sessions.storage.study_store import StudyStore
from voirdire.tui.worker import messages

# Every type that is written to the database, a file or `--json`, or read from a user's file.
ROOT_TYPES = {
    "event": Event,
    "case": Case,
    "session_file": SessionSnapshot,
    "study": Study,
    "cell": Cell,
    "catalogue": _UserCatalogue,
    "catalogue_family": ModelFamily,
    "tokenizer_signature": TokenizerSignature,
    "dialect_profile": ServerProfile,
    "cost": SessionCost,
    "evaluation": MethodEvaluation,
    "study_figure": ResultRow,
    "study_difference": PairedDifference,
}
# The keys of a tell, which the migration of 0.1 and 0.2 replaces, and the keys that it adds.
MIGRATED_KEYS = {"exchange.query.tell", "intent.query.tell", "prepared.bars"}
ADDED_KEYS = {
    *(f"{tag}.query.{key}" for tag in ("exchange", "intent") for key in ("answers", "source")),
    "exchange.decoding.logprobs",
    "prepared.notes",
}
RELEASES = {"0.1.0": 87, "0.2.0": 88, "0.3.0": 42}


def find_structs(type_info, path):
    """Yield the path and type of each struct in `type_info`, without descending into its fields."""
    if isinstance(type_info, msgspec.inspect.StructType):
        yield f"{path}<{type_info.tag}>" if type_info.tag else path, type_info
        return
    children = [getattr(type_info, name, None) for name in ("type", "item_type", "value_type")]
    for child in (*filter(None, children), *getattr(type_info, "types", ())):
        yield from find_structs(child, path)


def collect_structs():
    """Return each struct under ROOT_TYPES once, by the first path that reaches it."""
    pending = [
        *find_structs(msgspec.inspect.type_info(root), name) for name, root in ROOT_TYPES.items()
    ]
    structs = {}
    for path, struct in pending:
        if struct.cls not in (other.cls for other in structs.values()):
            structs[path] = struct
            for field in struct.fields:
                pending += find_structs(field.type, f"{path}.{field.encode_name}")
    return structs


def list_stored_names():
    lines = []
    for path, struct in collect_structs().items():
        for field in struct.fields:
            has_factory = field.default_factory is not msgspec.NODEFAULT
            default = field.default_factory() if has_factory else field.default
            suffix = "" if field.required else f" = {encode_json(default)}"
            lines.append(f"{path}.{field.encode_name}{suffix}")
    return lines


def parse_class(cls):
    return ast.parse(inspect.getsource(cls)).body[0]


def has_keyword(node, name):
    return any(keyword.arg == name for keyword in getattr(node, "keywords", ()))


def diff_keys(stored, encoded, path):
    """Return the paths of the keys that `encoded` lacks or changes, and of those that it adds."""
    if not (isinstance(stored, dict) and isinstance(encoded, dict)):
        return set() if stored == encoded else {path}, set()
    changed = {f"{path}.{key}" for key in stored.keys() - encoded.keys()}
    added = {f"{path}.{key}" for key in encoded.keys() - stored.keys()}
    for key in stored.keys() & encoded.keys():
        nested_changed, nested_added = diff_keys(stored[key], encoded[key], f"{path}.{key}")
        changed, added = changed | nested_changed, added | nested_added
    return changed, added


def select_rows(home, query):
    with closing(sqlite3.connect(home / "sessions.db")) as database:
        return database.execute(query).fetchall()


def install_release(home, release):
    home.mkdir()
    source = Path(__file__).parents[1] / f"sessions/released-{release}.db"
    shutil.copy(source, home / "sessions.db")


def test_no_stored_name_or_default_has_changed():
    expected = Path(__file__).with_name("stored_names.txt").read_text().splitlines()
    assert list_stored_names() == expected


def test_every_stored_field_has_an_explicit_name():
    implicit_fields = [
        f"{struct.cls.__name__}.{statement.target.id}"
        for struct in collect_structs().values()
        for statement in parse_class(struct.cls).body
        if isinstance(statement, ast.AnnAssign) and not has_keyword(statement.value, "name")
    ]
    assert implicit_fields == []


def test_every_event_and_worker_message_has_an_explicit_tag():
    classes = (messages.Command | messages.Reply).__args__
    assert [cls for cls in classes if not has_keyword(parse_class(cls), "tag")] == []


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_event_is_encoded_as_it_was_stored(home, release):
    install_release(home, release)
    stored_rows = select_rows(home, "SELECT event, data FROM events ORDER BY id")
    with closing(SessionStore()) as store:
        events = store.load_events(store.resolve_session_id("latest"))
        with closing(Session(store, Case(bases=(ModelConfig("b"),)))) as copy:
            copy.append(*events)
    query = f"SELECT event, data FROM events WHERE session = '{copy.id}' ORDER BY id"
    assert len(stored_rows) == RELEASES[release]
    changed_keys, added_keys = set(), set()
    for (tag, stored), (new_tag, encoded) in zip(
        stored_rows, select_rows(home, query), strict=True
    ):
        assert new_tag == tag
        changed, added = diff_keys(json.loads(stored), json.loads(encoded), tag)
        changed_keys, added_keys = changed_keys | changed, added_keys | added
    assert changed_keys == (set() if release == "0.3.0" else MIGRATED_KEYS)
    assert added_keys == (set() if release == "0.3.0" else ADDED_KEYS)


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_case_keeps_its_settings(home, release):
    install_release(home, release)
    ((stored,),) = select_rows(home, "SELECT settings FROM sessions")
    with closing(SessionStore()) as store:
        encoded = encode_json(store.load_case(store.resolve_session_id("latest")))
    changed_keys, _ = diff_keys(json.loads(stored), json.loads(encoded), "case")
    assert changed_keys == (set() if release == "0.3.0" else {"case.bundle"})


def test_a_released_study_is_encoded_as_it_was_stored(home):
    install_release(home, "0.2.0")
    ((settings, data),) = select_rows(home, "SELECT settings, data FROM studies, cells")
    with closing(StudyStore()) as studies:
        (study,) = studies.list_studies()
        (cell,) = studies.load_cells(study.id)
    assert json.loads(encode_json(study.settings)) == json.loads(settings)
    assert json.loads(encode_json(cell)) == json.loads(data)


def test_the_migrations_keep_their_names(home):
    SessionStore().close()
    names = select_rows(home, "SELECT name FROM _sqlite_migrations ORDER BY name")
    assert names == [("m001_sessions_and_events",), ("m002_studies",)]


def test_the_response_cache_keeps_its_file_name_and_content(home):
    model = SimpleNamespace(cache_key="key")
    cache.open_response_cache(model, Decoding(8, 0.5, 3, 7, 2)).add_values(
        {"a": Response("b", 2, "stop")}
    )
    (path,) = (home / "cache").iterdir()
    assert path.name == "52c46a02471e6dd062ef9834479ef301.jsonl"
    assert json.loads(path.read_text()) == {"a": {"text": "b", "tokens": 2, "finish": "stop"}}


def test_a_study_and_its_cells_keep_their_keys(tmp_path, monkeypatch):
    rows = (f"word{index} text,{'ab'[index % 2]},word{index}" for index in range(40))
    (tmp_path / "data.csv").write_text("\n".join(["text,label,rationale", *rows]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ModelLoader, "content_hash", "hash")
    study = Study(
        tasks=(Task("task", "data.csv"),), models=(StudyModelConfig("manual"),), sizes=(4,)
    )
    runner = StudyRunner(study, None)
    assert runner.named_study.id == "214a7a75"
    assert list(map(runner._compute_cell_key, runner.plans)) == ["6eef1639520d720a1dcbd41dd891af6e"]
