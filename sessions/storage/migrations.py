"""The database's migrations. Only ever append to them; docs/sessions.md gives the schema."""

from sqlite_utils import Database, Migrations

MIGRATIONS = Migrations("voirdire")


@MIGRATIONS(name="m001_sessions_and_events")
def create_session_tables(db: Database) -> None:
    for statement in (
        """CREATE TABLE sessions (
            id TEXT PRIMARY KEY,
            created TEXT NOT NULL,
            title TEXT NOT NULL,
            note TEXT NOT NULL,
            version TEXT NOT NULL,
            settings TEXT NOT NULL
        )""",
        """CREATE TABLE events (
            id INTEGER PRIMARY KEY,
            session TEXT NOT NULL REFERENCES sessions (id),
            time TEXT NOT NULL,
            event TEXT NOT NULL,
            data TEXT NOT NULL
        )""",
        "CREATE INDEX events_by_session ON events (session, event)",
        """CREATE TRIGGER events_are_immutable BEFORE UPDATE ON events
            BEGIN SELECT RAISE(ABORT, 'events are immutable'); END""",
        """CREATE VIEW exchanges AS SELECT session, time,
            json_extract(data, '$.number') AS number,
            json_extract(data, '$.model') AS model,
            json_extract(data, '$.role') AS role,
            json_extract(data, '$.query.kind') AS kind,
            json_extract(data, '$.query.prompt') AS prompt,
            json_extract(data, '$.response.text') AS response
            FROM events WHERE event = 'exchange'""",
        """CREATE VIEW suspicions AS SELECT session,
            json_extract(data, '$.number') AS number,
            json_extract(data, '$.suspect') AS suspect,
            json_extract(data, '$.method') AS method,
            coalesce(
                json_extract(settings, '$.bases[' || score.key || '].name'),
                json_extract(settings, '$.bases[' || score.key || '].model')
            ) AS base,
            score.value AS suspicion
            FROM events JOIN sessions ON sessions.id = session, json_each(data, '$.scores') AS score
            WHERE event = 'scored'""",
        """CREATE VIEW verdicts AS SELECT session, max(id) AS event_id,
            json_extract(data, '$.suspect') AS suspect,
            json_extract(data, '$.verdict.verdict') AS verdict,
            json_extract(data, '$.verdict.base') AS base,
            json_extract(data, '$.verdict.reason') AS reason
            FROM events WHERE event = 'judged' GROUP BY session, suspect""",
    ):
        db.execute(statement)


@MIGRATIONS(name="m002_studies")
def create_study_tables(db: Database) -> None:
    for statement in (
        "CREATE TABLE studies (id TEXT PRIMARY KEY, updated TEXT NOT NULL, settings TEXT NOT NULL)",
        """CREATE TABLE cells (
            study TEXT NOT NULL REFERENCES studies (id),
            place INTEGER NOT NULL,
            key TEXT NOT NULL,
            data TEXT NOT NULL,
            PRIMARY KEY (study, place)
        )""",
        "CREATE INDEX cells_by_key ON cells (key)",
    ):
        db.execute(statement)
