"""Stored sessions, and the journal that an interrogation writes."""

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from importlib.metadata import version
from itertools import takewhile
from typing import Any

from filelock import AcquireReturnProxy, BaseFileLock, Timeout
from msgspec.structs import replace

from voirdire.engine.case.loader import set_parents
from voirdire.engine.case.schema import Case, ModelConfig, assign_prompt_set
from voirdire.engine.core.errors import BadInput, VoirdireError
from voirdire.engine.core.events import Event, Exchange, QuerySentEvent
from voirdire.engine.core.filesystem import create_file_lock
from voirdire.engine.core.paths import get_data_directory
from voirdire.engine.core.sanitization import replace_surrogates
from voirdire.engine.core.serialization import encode_json
from voirdire.sessions.storage import legacy_migrations
from voirdire.sessions.storage.database import Database, get_timestamp
from voirdire.sessions.storage.suspect_identity import is_same_suspect
lazy from voirdire.engine.evidence.fixed_probes import list_probe_prompts
lazy from voirdire.engine.models.cache import delete_responses

LATEST_SESSION = "latest"


class SessionStore(Database):
    def resolve_session_id(self, name: str) -> str:
        """The session with this id, or the only one whose id starts so, or the newest."""
        if name == LATEST_SESSION:
            rows = self._query_rows("SELECT id FROM sessions ORDER BY rowid DESC LIMIT 1")
        else:
            query = "SELECT id FROM sessions WHERE substr(id, 1, ?) = ?"
            rows = self._query_rows(query, len(name), replace_surrogates(name))
        if not name or len(rows) != 1:
            problem = "Several sessions start with" if name and rows else "There is no session"
            raise BadInput(f"{problem} {name!r}. `voirdire sessions` lists them.")
        return str(rows[0]["id"])

    def load_case(self, session: str) -> Case:
        (row,) = self._query_rows("SELECT title, settings FROM sessions WHERE id = ?", session)
        with self._translate_errors(f"The case of session {session}"):
            case = legacy_migrations.decode_case(json.loads(row["settings"]))
        return replace(case, title=row["title"])

    def load_note(self, session: str) -> str:
        return str(self._query_rows("SELECT note FROM sessions WHERE id = ?", session)[0]["note"])

    def update_metadata(
        self, session: str, title: str | None = None, note: str | None = None
    ) -> None:
        texts = [text and replace_surrogates(text) for text in (title, note)]
        with self._translate_errors(), self._db.atomic():
            self._db.execute(
                "UPDATE sessions SET title = ifnull(?, title), note = ifnull(?, note) WHERE id = ?",
                [*texts, session],
            )

    def replace_case(self, session: str, case: Case) -> None:
        with self._translate_errors(), self._db.atomic():
            query = "UPDATE sessions SET settings = ? WHERE id = ?"
            self._db.execute(query, [encode_json(case), session])

    def delete_session(self, name: str) -> None:
        """Delete a session, and erase its prompts from the database's files and from the cache."""
        session = self.resolve_session_id(name)
        with _lock_session(session), self._translate_errors():
            self._delete_cached_responses(session)
            with self._db.atomic():
                self._db.execute("DELETE FROM events WHERE session = ?", [session])
                self._db.execute("DELETE FROM sessions WHERE id = ?", [session])
            # Deleted rows stay in free pages until a VACUUM, and in the log until it is truncated.
            self._db.execute("VACUUM")
            is_busy, *_ = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_busy:
            raise VoirdireError(
                f"Session {session} is deleted, but its text stays in {self._path} until the "
                "other programs that are reading that file close it."
            )

    def _delete_cached_responses(self, session: str) -> None:
        public_prompts = set(list_probe_prompts())
        try:
            has_query_files, events = (
                bool(self.load_case(session).query_files),
                self.load_events(session),
            )
        except VoirdireError:  # an unreadable session can be deleted too
            has_query_files, events = True, []
        prompts = {
            event.query.text for event in events if isinstance(event, QuerySentEvent | Exchange)
        }
        # The bases also answer prompts of a query file that no suspect was asked.
        delete_responses(
            lambda prompt: prompt not in public_prompts and (has_query_files or prompt in prompts)
        )

    def list_attempts(self, session: str, suspect: ModelConfig) -> list[dict[str, Any]]:
        """Return the other sessions on `suspect`, oldest first, each with its verdict."""
        query = "SELECT verdict, base FROM verdicts WHERE session = ? AND suspect = ?"
        return [
            {"session": other, "created": created, "verdict": None, "base": None}
            | next(iter(self._query_rows(query, other, replace_surrogates(label))), {})
            for other, created, label in self._find_suspect(suspect)
            if other != session
        ]

    def find_last_attempt(self, session: str, suspect: ModelConfig) -> str:
        """Return the latest session before `session` in which `suspect` answered, or ""."""
        attempts = self._find_suspect(suspect)
        earlier = list(takewhile(lambda attempt: attempt[0] != session, attempts))
        query = "SELECT 1 FROM exchanges WHERE session = ? AND model = ? LIMIT 1"
        answered = (
            s
            for s, _, label in earlier[::-1]
            if self._query_rows(query, s, replace_surrogates(label))
        )
        return next(answered, "")

    def _find_suspect(self, suspect: ModelConfig) -> Iterator[tuple[str, str, str]]:
        """Yield the id, creation time and suspect's label of each session on it, oldest first."""
        rows = self._query_rows(
            """SELECT sessions.id, created, value FROM sessions, json_each(settings, '$.suspects')
            ORDER BY sessions.rowid"""
        )
        for row in rows:
            fields = json.loads(row["value"])
            entry = ModelConfig(
                fields["model"], fields.get("name", ""), is_offline="recorded" in fields
            )
            if is_same_suspect(entry, suspect):
                yield row["id"], row["created"], entry.label

    def load_events(self, session: str) -> list[Event]:
        rows = self._query_rows("SELECT data FROM events WHERE session = ? ORDER BY id", session)
        with self._translate_errors(f"An event of session {session}"):
            return legacy_migrations.decode_events(
                json.loads(f"[{','.join(r['data'] for r in rows)}]")
            )

    def load_timestamps(self, session: str) -> dict[str, str]:
        rows = self._query_rows(
            """SELECT number AS key, time FROM exchanges WHERE session = ?1
            UNION ALL SELECT 'started', created FROM sessions WHERE id = ?1
            UNION ALL SELECT 'finished', max(time) FROM events
                WHERE session = ?1 AND event IN ('exchange', 'judged')""",
            session,
        )
        return {str(row["key"]): row["time"] for row in rows if row["time"]}

    def list_sessions(self) -> list[dict[str, Any]]:
        """Every session with its latest verdicts, newest first."""
        sessions: dict[str, dict[str, Any]] = {
            row["session"]: row | {"verdicts": []}
            for row in self._query_rows(
                "SELECT id AS session, created, title, note FROM sessions ORDER BY rowid DESC"
            )
        }
        for row in self._query_rows("SELECT session, suspect, verdict, base FROM verdicts"):
            if session := sessions.get(row.pop("session")):
                session["verdicts"].append(row)
        return list(sessions.values())

    def append_events(self, session: str, case: Case | None, events: tuple[Event, ...]) -> None:
        """Commit the events together. Give the case with a session's first events."""
        time = get_timestamp()
        with self._translate_errors(), self._db.atomic():
            if case:
                title = replace_surrogates(case.title)
                self._db.execute(
                    "INSERT INTO sessions VALUES (?, ?, ?, '', ?, ?)",
                    [session, time, title, version("voirdire"), encode_json(case)],
                )
            self._db.conn.executemany(
                "INSERT INTO events (session, time, event, data) VALUES (?, ?, ?, ?)",
                [(session, time, e.tag, encode_json(e)) for e in events],
            )


class Session:
    """The journal of one session, held by one process at a time. Its first event stores it.

    A new session gets its own `draw`, and so its own prompts, unless `case` has a seed.
    """

    def __init__(self, store: SessionStore, case: Case, stored_id: str = "") -> None:
        self.id, self.is_stored = stored_id or secrets.token_hex(4), bool(stored_id)
        self.case = case if stored_id else assign_prompt_set(case)
        self._store, self._lock = store, _lock_session(self.id).lock

    @classmethod
    def resume(cls, store: SessionStore, name: str) -> Session:
        found = store.resolve_session_id(name)
        return cls(store, store.load_case(found), found)

    def set_base_parents(self, parents: Mapping[str, str]) -> None:
        """Set each base's `parent`, by its label. Call it before the lineup is prepared."""
        self.case = set_parents(self.case, parents)
        if self.is_stored:
            self._store.replace_case(self.id, self.case)

    def append(self, *events: Event) -> None:
        self._store.append_events(self.id, None if self.is_stored else self.case, events)
        self.is_stored = True

    def load_events(self) -> list[Event]:
        return self._store.load_events(self.id)

    def close(self) -> None:
        self._lock.release()


def _lock_session(session: str) -> AcquireReturnProxy[BaseFileLock]:
    """Acquire the lock of `session`, which one process holds at a time."""
    if not session.isalnum():
        raise BadInput(f"{session!r} is not an id that voirdire gave to a session.")
    try:
        return create_file_lock(get_data_directory() / "locks" / session, blocking=False).acquire()
    except Timeout:
        raise VoirdireError(f"Session {session} is in use by another voirdire.") from None


def store_events(case: Case, events: Sequence[Event]) -> str:
    """Begin a session with events from elsewhere, and give its id."""
    with closing(SessionStore()) as store, closing(Session(store, case)) as session:
        session.append(*events)
        return session.id
