"""The tables, and the migrations that lead to them. No column is ever NULL: 0 and '' mean "none"."""

from aioflow.exceptions import SchemaTooNew
from aioflow.store.database import Table

# `runs.wake_at` is the time at which a run that has left memory is next needed, or one of these.
DONE = -1.0
IN_MEMORY = 0.0
AT_ONCE = 1.0
NEVER = 1e15
# The values above that, up to this one, each name a line in which running runs wait for slots.
LAST_LINE = NEVER + 2**32
# A queued run that waits for its `run_after`, and so is not in its DAG's queue yet.
DELAYED = 2e15
# A queued run that waits for its DAG's limits, in the lane that its row names.
IN_LANE = 3e15

# What `dag_states.paused` says, besides 0 and 1, of a DAG that is paused only because it was new in a folder.
PAUSED_AS_NEW = 2

# Each entry takes a store from the version before it to its own. A released entry is never edited.
# A dialect fills in {id}, {serial}, {clustered} and {binary}.
MIGRATIONS: list[str] = [
    """
    CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE dags (dag_id TEXT PRIMARY KEY, version TEXT NOT NULL, structure TEXT NOT NULL);
    CREATE TABLE dag_states (dag_id TEXT PRIMARY KEY, paused BIGINT NOT NULL);
    CREATE TABLE dag_cards (
        dag_id TEXT PRIMARY KEY, loaded BIGINT NOT NULL, words TEXT NOT NULL, tags TEXT NOT NULL, card TEXT NOT NULL
    );
    CREATE TABLE dag_files (file TEXT PRIMARY KEY, digest TEXT NOT NULL, text TEXT NOT NULL);
    CREATE TABLE schedules (
        dag_id TEXT PRIMARY KEY, next_logical_date DOUBLE PRECISION NOT NULL, next_run_after DOUBLE PRECISION NOT NULL,
        cursor TEXT NOT NULL
    );
    CREATE TABLE backfills (id {id}, dag_id TEXT NOT NULL, state TEXT NOT NULL, job TEXT NOT NULL);
    CREATE TABLE asset_events (key TEXT NOT NULL, id BIGINT NOT NULL, event TEXT NOT NULL, PRIMARY KEY (key, id));
    CREATE TABLE asset_queue (
        dag_id TEXT NOT NULL, key TEXT NOT NULL, id BIGINT NOT NULL, event TEXT NOT NULL, PRIMARY KEY (dag_id, key, id)
    );
    CREATE TABLE runs (
        key {id}, dag_id TEXT NOT NULL, run_id TEXT NOT NULL, run_type TEXT NOT NULL,
        logical_date DOUBLE PRECISION NOT NULL, run_after DOUBLE PRECISION NOT NULL, conf TEXT NOT NULL,
        interval_start DOUBLE PRECISION NOT NULL, interval_end DOUBLE PRECISION NOT NULL, state TEXT NOT NULL,
        started_at DOUBLE PRECISION NOT NULL, ended_at DOUBLE PRECISION NOT NULL,
        wake_at DOUBLE PRECISION NOT NULL, extra TEXT NOT NULL
    );
    CREATE UNIQUE INDEX runs_by_id ON runs (dag_id, run_id);
    CREATE INDEX runs_by_date ON runs (dag_id, logical_date);
    CREATE INDEX runs_live ON runs (dag_id, state, wake_at, key) WHERE wake_at >= 0;
    CREATE TABLE tasks (
        run BIGINT NOT NULL, task_id TEXT NOT NULL, map_index BIGINT NOT NULL, state TEXT NOT NULL,
        try_number BIGINT NOT NULL, started_at DOUBLE PRECISION NOT NULL, ended_at DOUBLE PRECISION NOT NULL,
        extra TEXT NOT NULL, result TEXT NOT NULL, xcom TEXT NOT NULL,
        PRIMARY KEY (run, task_id, map_index)
    ) {clustered};
    CREATE TABLE large_xcoms (
        run BIGINT NOT NULL, task_id TEXT NOT NULL, map_index BIGINT NOT NULL, result TEXT NOT NULL, xcom TEXT NOT NULL,
        PRIMARY KEY (run, task_id, map_index)
    );
    CREATE TABLE tries (
        run BIGINT NOT NULL, task_id TEXT NOT NULL, map_index BIGINT NOT NULL, try_number BIGINT NOT NULL,
        state TEXT NOT NULL, started_at DOUBLE PRECISION NOT NULL, ended_at DOUBLE PRECISION NOT NULL,
        error TEXT NOT NULL,
        PRIMARY KEY (run, task_id, map_index, try_number)
    ) {clustered};
    CREATE TABLE waits (
        run BIGINT NOT NULL, task_id TEXT NOT NULL, map_index BIGINT NOT NULL, key TEXT NOT NULL,
        kind TEXT NOT NULL, what TEXT NOT NULL, since DOUBLE PRECISION NOT NULL, due DOUBLE PRECISION NOT NULL,
        deadline DOUBLE PRECISION NOT NULL, answer TEXT NOT NULL, data TEXT NOT NULL,
        PRIMARY KEY (run, task_id, map_index)
    ) {clustered};
    CREATE INDEX waits_by_key ON waits (key, run) WHERE key > '';
    CREATE TABLE callbacks (
        run BIGINT NOT NULL, task_id TEXT NOT NULL, map_index BIGINT NOT NULL, try_number BIGINT NOT NULL,
        state TEXT NOT NULL, error TEXT NOT NULL,
        PRIMARY KEY (run, task_id, map_index, try_number, state)
    ) {clustered};
    CREATE TABLE queued_alarms (run {id}, at DOUBLE PRECISION NOT NULL);
    CREATE INDEX queued_alarms_by_time ON queued_alarms (at);
    CREATE TABLE logs (
        seq {id}, run BIGINT NOT NULL, task_id TEXT NOT NULL, map_index BIGINT NOT NULL,
        try_number BIGINT NOT NULL, text TEXT NOT NULL
    );
    CREATE INDEX logs_by_try ON logs (run, task_id, map_index, try_number, seq);
    CREATE TABLE events (last_seq {id}, at DOUBLE PRECISION NOT NULL, events TEXT NOT NULL);
    CREATE TABLE subscriptions (name TEXT PRIMARY KEY, seq BIGINT NOT NULL);
    CREATE TABLE signals (name TEXT PRIMARY KEY, payload TEXT NOT NULL, sent_at DOUBLE PRECISION NOT NULL);
    CREATE TABLE kept_values (
        run BIGINT NOT NULL, owner TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL,
        expires DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (run, owner, key)
    );
    CREATE TABLE variables (key TEXT PRIMARY KEY, value TEXT NOT NULL, description TEXT NOT NULL);
    CREATE TABLE connections (conn_id TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE pools (name TEXT PRIMARY KEY, slots BIGINT NOT NULL, description TEXT NOT NULL);
    CREATE TABLE inbox (seq {serial}, id TEXT NOT NULL, command TEXT NOT NULL);
    CREATE INDEX inbox_by_id ON inbox (id);
    CREATE TABLE replies (id TEXT PRIMARY KEY, at DOUBLE PRECISION NOT NULL, reply TEXT NOT NULL)
    """,
    """
    ALTER TABLE asset_events ADD COLUMN at DOUBLE PRECISION NOT NULL DEFAULT 0;
    CREATE TABLE partition_updates (
        dag_id TEXT NOT NULL, id BIGINT NOT NULL, size BIGINT NOT NULL, event TEXT NOT NULL, PRIMARY KEY (dag_id, id)
    );
    CREATE TABLE partition_parts (
        dag_id TEXT NOT NULL, key TEXT NOT NULL, asset TEXT NOT NULL, upstream TEXT NOT NULL, id BIGINT NOT NULL,
        due BIGINT NOT NULL, event TEXT NOT NULL,
        PRIMARY KEY (key, dag_id, asset, upstream)
    );
    CREATE INDEX partition_parts_by_age ON partition_parts (dag_id, id) WHERE id > 0;
    CREATE INDEX partition_parts_due ON partition_parts (dag_id, key, due) WHERE due > 0;
    CREATE TABLE input_requests (
        run BIGINT NOT NULL, task_id TEXT NOT NULL, map_index BIGINT NOT NULL, number BIGINT NOT NULL,
        try_number BIGINT NOT NULL, asked_at DOUBLE PRECISION NOT NULL, deadline DOUBLE PRECISION NOT NULL,
        question TEXT NOT NULL, state TEXT NOT NULL, closed_at DOUBLE PRECISION NOT NULL, answer TEXT NOT NULL,
        PRIMARY KEY (run, task_id, map_index, number)
    );
    CREATE INDEX tasks_failed ON tasks (run, task_id, map_index) WHERE state = 'failed';
    CREATE INDEX runs_failed ON runs (key) WHERE state = 'failed';
    CREATE INDEX runs_failed_by_date ON runs (dag_id, logical_date) WHERE state = 'failed';
    CREATE INDEX input_requests_waiting ON input_requests (asked_at) WHERE state = 'waiting'
    """,
    """
    CREATE TABLE dag_versions (
        dag_id TEXT NOT NULL, version TEXT NOT NULL, structure TEXT NOT NULL, PRIMARY KEY (dag_id, version)
    );
    INSERT INTO dag_versions SELECT dag_id, substr(version, 1, 16), structure FROM dags;
    ALTER TABLE runs ADD COLUMN version TEXT NOT NULL DEFAULT '';
    UPDATE runs SET version = coalesce((SELECT version FROM dag_versions WHERE dag_id = runs.dag_id), '')
        WHERE wake_at >= 0;
    CREATE TABLE held_runs (run {id}, dag_id TEXT NOT NULL);
    ALTER TABLE signals RENAME TO latest_signals;
    CREATE TABLE signals (
        name TEXT NOT NULL, seq BIGINT NOT NULL, last_run BIGINT NOT NULL, sent_at DOUBLE PRECISION NOT NULL,
        payload TEXT NOT NULL,
        PRIMARY KEY (name, seq)
    );
    INSERT INTO signals SELECT name, 1, (SELECT coalesce(max(key), 0) FROM runs), sent_at, payload FROM latest_signals;
    DROP TABLE latest_signals;
    CREATE TABLE signal_claims (
        run BIGINT NOT NULL, task_id TEXT NOT NULL, map_index BIGINT NOT NULL, name TEXT NOT NULL,
        dag_id TEXT NOT NULL, sensor TEXT NOT NULL, first BIGINT NOT NULL, last_run BIGINT NOT NULL,
        last_seq BIGINT NOT NULL,
        PRIMARY KEY (run, task_id, map_index, name)
    ) {clustered};
    INSERT INTO signal_claims SELECT run, task_id, map_index, substr(waits.key, 8), dag_id,
        CASE WHEN task_id LIKE '%@%' THEN rtrim(rtrim(task_id, '0123456789'), '@') ELSE task_id END, 1, 0, 0
        FROM waits JOIN runs ON runs.key = waits.run WHERE waits.key LIKE 'signal %';
    CREATE INDEX signal_claims_by_name ON signal_claims (name, dag_id, sensor, first, last_run, last_seq);
    CREATE TABLE signal_sensors (dag_id TEXT NOT NULL, sensor TEXT NOT NULL, PRIMARY KEY (dag_id, sensor));
    INSERT INTO signal_sensors SELECT DISTINCT dag_id, sensor FROM signal_claims;
    CREATE TABLE iteration_starts (
        run BIGINT NOT NULL, task_id TEXT NOT NULL, map_index BIGINT NOT NULL, seq BIGINT NOT NULL,
        PRIMARY KEY (run, task_id, map_index)
    ) {clustered};
    CREATE TABLE run_labels (
        run BIGINT NOT NULL, label TEXT NOT NULL, run_dag TEXT NOT NULL, run_date DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (run, label)
    ) {clustered};
    CREATE INDEX run_labels_by_label ON run_labels (label, run);
    CREATE INDEX run_labels_by_date ON run_labels (label, run_dag, run_date, run);
    CREATE TABLE seen_files (
        dag_id TEXT NOT NULL, file TEXT NOT NULL, version TEXT NOT NULL, missing_since DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (dag_id, file)
    ) {clustered};
    CREATE TABLE named_schedules (
        name TEXT PRIMARY KEY, dag_id TEXT NOT NULL, spec TEXT NOT NULL, last_tick DOUBLE PRECISION NOT NULL,
        next_at DOUBLE PRECISION NOT NULL, active TEXT NOT NULL
    );
    CREATE INDEX named_schedules_by_time ON named_schedules (dag_id, next_at);
    CREATE TABLE delayed_runs (run {id}, made_at DOUBLE PRECISION NOT NULL);
    CREATE TABLE limit_marks (
        seq {id}, name TEXT NOT NULL, digest TEXT NOT NULL, kind TEXT NOT NULL, at DOUBLE PRECISION NOT NULL,
        until DOUBLE PRECISION NOT NULL
    );
    CREATE INDEX limit_marks_by_end ON limit_marks (until);
    CREATE TABLE limited_runs (run {id}, lane TEXT NOT NULL);
    CREATE TABLE absorbed_triggers (
        dag_id TEXT NOT NULL, run_id TEXT NOT NULL, run BIGINT NOT NULL, conf TEXT NOT NULL,
        logical_date DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (dag_id, run_id)
    );
    CREATE INDEX absorbed_triggers_by_run ON absorbed_triggers (run)
    """,
    """
    ALTER TABLE large_xcoms ADD COLUMN data {binary};
    CREATE TABLE tokens (
        name TEXT PRIMARY KEY, digest TEXT NOT NULL, role TEXT NOT NULL, made_by TEXT NOT NULL,
        made_at DOUBLE PRECISION NOT NULL, expires DOUBLE PRECISION NOT NULL
    );
    CREATE INDEX tokens_by_digest ON tokens (digest);
    CREATE TABLE ended_sessions (session TEXT PRIMARY KEY, expires DOUBLE PRECISION NOT NULL);
    CREATE TABLE audit (
        id {id}, at DOUBLE PRECISION NOT NULL, actor TEXT NOT NULL, role TEXT NOT NULL, via TEXT NOT NULL,
        action TEXT NOT NULL, dag_id TEXT NOT NULL, run_id TEXT NOT NULL, details TEXT NOT NULL, words TEXT NOT NULL
    );
    CREATE INDEX audit_by_time ON audit (at, id);
    CREATE INDEX audit_by_actor ON audit (actor, at, id);
    CREATE INDEX audit_by_action ON audit (action, at, id);
    CREATE INDEX audit_by_dag ON audit (dag_id, at, id);
    CREATE TABLE notes (
        run BIGINT NOT NULL, task_id TEXT NOT NULL, map_index BIGINT NOT NULL, text TEXT NOT NULL, author TEXT NOT NULL,
        at DOUBLE PRECISION NOT NULL, words TEXT NOT NULL,
        PRIMARY KEY (run, task_id, map_index)
    );
    CREATE INDEX notes_by_time ON notes (at, run, task_id, map_index);
    CREATE INDEX input_requests_by_time ON input_requests (asked_at, run, task_id, map_index, number);
    DROP INDEX input_requests_waiting;
    CREATE INDEX input_requests_waiting ON input_requests (asked_at, run, task_id, map_index, number)
        WHERE state = 'waiting';
    CREATE INDEX held_runs_by_dag ON held_runs (dag_id, run);
    CREATE INDEX waits_by_kind ON waits (kind, since);
    CREATE TABLE late_runs (run {id}, at DOUBLE PRECISION NOT NULL, what TEXT NOT NULL);
    CREATE INDEX runs_failed_by_end ON runs (dag_id, ended_at) WHERE state = 'failed';
    CREATE TABLE activity (
        at {id}, tasks_succeeded BIGINT NOT NULL, tasks_failed BIGINT NOT NULL, runs_succeeded BIGINT NOT NULL,
        runs_failed BIGINT NOT NULL, longest_wait DOUBLE PRECISION NOT NULL, waiting_since DOUBLE PRECISION NOT NULL
    );
    CREATE TABLE dag_assets (dag_id TEXT PRIMARY KEY, links TEXT NOT NULL);
    CREATE INDEX named_schedules_by_dag ON named_schedules (dag_id, name);
    CREATE INDEX audit_by_run ON audit (run_id, dag_id, at, id);
    ALTER TABLE runs ADD COLUMN lane TEXT NOT NULL DEFAULT '';
    UPDATE runs SET lane = (SELECT lane FROM limited_runs WHERE run = runs.key)
        WHERE key IN (SELECT run FROM limited_runs) AND state IN ('queued', 'running');
    DROP TABLE limited_runs;
    CREATE INDEX runs_in_lanes ON runs (key) WHERE lane > '';
    ALTER TABLE runs ADD COLUMN schedule TEXT NOT NULL DEFAULT '';
    UPDATE runs SET schedule = CASE WHEN run_id LIKE 'subdag%' THEN substr(run_id, 9) ELSE run_id END
        WHERE key IN (SELECT run FROM run_labels) AND (
            run_id LIKE 'scheduled!_!_%!_!__%' ESCAPE '!' OR run_id LIKE 'triggered!_!_%!_!_for!_!__%' ESCAPE '!'
            OR run_id LIKE 'subdag!_!_scheduled!_!_%!_!__%' ESCAPE '!'
            OR run_id LIKE 'subdag!_!_triggered!_!_%!_!_for!_!__%' ESCAPE '!'
        );
    UPDATE runs SET schedule = CASE WHEN schedule LIKE 'scheduled%'
        THEN substr(ltrim(substr(schedule, 12), '0123456789T:+-.'), 3)
        ELSE substr(ltrim(substr(schedule, 12), '0123456789T:+-.abcdef_'), 5) END WHERE schedule > '';
    CREATE INDEX runs_by_schedule ON runs (dag_id, schedule, logical_date, key) WHERE schedule != '';
    CREATE TABLE labelled AS SELECT run, count(*) AS labels FROM run_labels GROUP BY run HAVING count(*) > 1;
    INSERT INTO run_labels SELECT a.run, a.label || '+', a.run_dag, a.run_date
        FROM labelled JOIN run_labels AS a ON a.run = labelled.run WHERE labels > 3
        UNION ALL SELECT a.run, a.label || b.label, a.run_dag, a.run_date
        FROM labelled JOIN run_labels AS a ON a.run = labelled.run
        JOIN run_labels AS b ON b.run = a.run AND b.label > a.label WHERE labels <= 3
        UNION ALL SELECT a.run, a.label || b.label || c.label, a.run_dag, a.run_date
        FROM labelled JOIN run_labels AS a ON a.run = labelled.run
        JOIN run_labels AS b ON b.run = a.run AND b.label > a.label
        JOIN run_labels AS c ON c.run = a.run AND c.label > b.label WHERE labels = 3;
    DROP TABLE labelled;
    CREATE TABLE messages (
        run BIGINT NOT NULL, seq BIGINT NOT NULL, name_digest TEXT NOT NULL, id_digest TEXT NOT NULL,
        posted_at DOUBLE PRECISION NOT NULL, task_id TEXT NOT NULL, map_index BIGINT NOT NULL,
        taken_at DOUBLE PRECISION NOT NULL, header TEXT NOT NULL, payload TEXT NOT NULL,
        PRIMARY KEY (run, seq)
    );
    CREATE INDEX messages_unread ON messages (run, name_digest, seq) WHERE task_id = '';
    CREATE INDEX messages_by_id ON messages (id_digest, run) WHERE id_digest > '';
    CREATE INDEX undos_failed ON tasks (run, task_id) WHERE state = 'failed' AND task_id LIKE '%:undo%';
    CREATE TABLE updates (
        run BIGINT NOT NULL, seq BIGINT NOT NULL, task_id TEXT NOT NULL, map_index BIGINT NOT NULL,
        try_number BIGINT NOT NULL, number BIGINT NOT NULL, at DOUBLE PRECISION NOT NULL, value TEXT NOT NULL,
        PRIMARY KEY (run, seq)
    );
    CREATE INDEX updates_by_task ON updates (run, task_id, map_index, number, seq);
    CREATE TABLE processes (
        id TEXT PRIMARY KEY, beat BIGINT NOT NULL, sent BIGINT NOT NULL, edition BIGINT NOT NULL,
        seen_at DOUBLE PRECISION NOT NULL, profile TEXT NOT NULL
    );
    CREATE TABLE assignments (
        run BIGINT NOT NULL, id BIGINT NOT NULL, task_id TEXT NOT NULL, map_index BIGINT NOT NULL,
        try_number BIGINT NOT NULL, process TEXT NOT NULL, slots TEXT NOT NULL,
        PRIMARY KEY (run, id)
    ) {clustered};
    CREATE TABLE process_batches (
        seq {serial}, recipient TEXT NOT NULL, sender TEXT NOT NULL, more BIGINT NOT NULL, body {binary}
    );
    CREATE INDEX process_batches_by_recipient ON process_batches (recipient, seq)
    """,
]

META = Table("meta", ("name",), ("value",))
DAGS = Table("dags", ("dag_id",), ("version", "structure"))
# Each graph that a DAG has had. A run names the one that it ran.
DAG_VERSIONS = Table("dag_versions", ("dag_id", "version"), ("structure",))
DAG_STATES = Table("dag_states", ("dag_id",), ("paused",))
DAG_CARDS = Table("dag_cards", ("dag_id",), ("loaded", "words", "tags", "card"))
DAG_FILES = Table("dag_files", ("file",), ("digest", "text"))
SCHEDULES = Table("schedules", ("dag_id",), ("next_logical_date", "next_run_after", "cursor"))
NAMED_SCHEDULES = Table(
    "named_schedules", ("name",), ("dag_id", "spec", "last_tick", "next_at", "active"), sensitive=("spec",)
)
BACKFILLS = Table("backfills", ("id",), ("state", "job"), fixed=("dag_id",), sensitive=("job",))
ASSET_EVENTS = Table("asset_events", ("key", "id"), fixed=("event", "at"), sensitive=("event",))
ASSET_QUEUE = Table("asset_queue", ("dag_id", "key", "id"), fixed=("event",), sensitive=("event",))
PARTITION_UPDATES = Table("partition_updates", ("dag_id", "id"), fixed=("size", "event"), sensitive=("event",))
PARTITION_PARTS = Table(
    "partition_parts", ("dag_id", "key", "asset", "upstream"), ("id", "due", "event"), sensitive=("event",)
)
# A live run's `lane` lists its DAG's limits by name, each with the digest of its key.
RUNS = Table(
    "runs",
    ("key",),
    ("interval_start", "interval_end", "state", "started_at", "ended_at", "wake_at", "extra", "version", "lane"),
    fixed=("dag_id", "run_id", "run_type", "logical_date", "run_after", "conf", "schedule"),
    sensitive=("conf", "extra"),
)
_INSTANCE = ("run", "task_id", "map_index")
TASKS = Table("tasks", _INSTANCE, ("state", "try_number", "started_at", "ended_at", "extra", "result", "xcom"))
# SQLite reads the whole of each clustered row that a search passes, so a long one would slow all writes near it.
# XComs of more than this many characters lie in a table of their own, and the task's row has the mark instead.
LARGE_XCOM = 800
LARGE_MARK = "@"
# `data` is the binary data that the texts refer to.
LARGE_XCOMS = Table("large_xcoms", _INSTANCE, ("result", "xcom", "data"))
_OF_LARGE = (
    "(SELECT large.{} FROM large_xcoms AS large WHERE large.run = tasks.run AND large.task_id = tasks.task_id "
    "AND large.map_index = tasks.map_index)"
)
XCOM_COLUMNS = ", ".join(
    [
        *(
            f"CASE WHEN tasks.{column} = '{LARGE_MARK}' THEN {_OF_LARGE.format(column)} ELSE tasks.{column} END"
            for column in ("result", "xcom")
        ),
        f"CASE WHEN '{LARGE_MARK}' IN (tasks.result, tasks.xcom) THEN {_OF_LARGE.format('data')} END",
    ]
)
IS_UNDO = "task_id LIKE '%:undo%' AND rtrim(task_id, '0123456789') LIKE '%:undo'"
# Its first two terms let the database use the index `undos_failed`.
FAILED_UNDO = f"tasks.state = 'failed' AND {IS_UNDO}"
TRIES = Table("tries", (*_INSTANCE, "try_number"), ("state", "started_at", "ended_at", "error"))
WAITS = Table(
    "waits", _INSTANCE, ("key", "kind", "what", "since", "due", "deadline", "answer", "data"), sensitive=("data",)
)
CALLBACKS = Table("callbacks", (*_INSTANCE, "try_number", "state"), ("error",))
HELD_RUNS = Table("held_runs", ("run",), fixed=("dag_id",))
QUEUED_ALARMS = Table("queued_alarms", ("run",), ("at",))
# The run's DAG and logical date are repeated, so that the index gives a label's runs in the order of a listing.
RUN_LABELS = Table("run_labels", ("run", "label"), fixed=("run_dag", "run_date"))
# When a run was made, if that was before its `run_after`.
DELAYED_RUNS = Table("delayed_runs", ("run",), fixed=("made_at",))
# The files that `NewFiles` has made a run for. They outlast those runs.
SEEN_FILES = Table("seen_files", ("dag_id", "file"), ("version", "missing_since"))
LOGS = Table("logs", ("seq",), fixed=(*_INSTANCE, "try_number", "text"))
EVENTS = Table("events", ("last_seq",), fixed=("at", "events"))
SUBSCRIPTIONS = Table("subscriptions", ("name",), ("seq",))
# `last_run` and `last_seq` are the latest run's key and signal's seq when a row was made. Clocks can tie.
SIGNALS = Table("signals", ("name", "seq"), fixed=("last_run", "sent_at", "payload"), sensitive=("payload",))
# `sensor` is the task's declared id. What pruned runs had claimed is kept under run 0, for as long as the signal is.
SIGNAL_CLAIMS = Table("signal_claims", (*_INSTANCE, "name"), ("dag_id", "sensor", "first", "last_run", "last_seq"))
# The tasks that have ever made a claim.
SIGNAL_SENSORS = Table("signal_sensors", ("dag_id", "sensor"))
# Where among the signals a loop's gate began the next iteration.
ITERATION_STARTS = Table("iteration_starts", _INSTANCE, ("seq",))
# What tasks put in their state stores. An asset's values have no run.
KEPT_VALUES = Table("kept_values", ("run", "owner", "key"), ("value", "expires"), sensitive=("value",))
INPUT_REQUESTS = Table(
    "input_requests",
    (*_INSTANCE, "number"),
    ("state", "closed_at", "answer"),
    fixed=("try_number", "asked_at", "deadline", "question"),
    sensitive=("question", "answer"),
)
# `header` has the name and the id, and `task_id` is of the task that took it.
MESSAGES = Table(
    "messages",
    ("run", "seq"),
    ("task_id", "map_index", "taken_at"),
    fixed=("name_digest", "id_digest", "posted_at", "header", "payload"),
    sensitive=("header", "payload"),
)
# What tasks have published. `seq` counts within the run, and `number` within the attempt.
UPDATES = Table(
    "updates",
    ("run", "seq"),
    fixed=("task_id", "map_index", "try_number", "number", "at", "value"),
    sensitive=("value",),
)
VARIABLES = Table("variables", ("key",), ("value", "description"), secret=("value",))
CONNECTIONS = Table("connections", ("conn_id",), ("value",), secret=("value",))
POOLS = Table("pools", ("name",), ("slots", "description"))
# The starts that a rate still counts, and the rests that `RetryAfter` asked for. `digest` stands for the key.
LIMIT_MARKS = Table("limit_marks", ("seq",), ("kind", "at", "until"), fixed=("name", "digest"))
# Triggers that made no run of their own, because of an `overlap`, and the run that each was given.
ABSORBED_TRIGGERS = Table(
    "absorbed_triggers", ("dag_id", "run_id"), ("run", "conf", "logical_date"), sensitive=("conf",)
)
TOKENS = Table("tokens", ("name",), ("digest", "role", "made_by", "made_at", "expires"))
# The browsers that have signed out, until their cookies would have expired.
ENDED_SESSIONS = Table("ended_sessions", ("session",), ("expires",))
# `words` is what a search reads, in lower case. Entries outlast the runs that they name.
AUDIT = Table("audit", ("id",), fixed=("at", "actor", "role", "via", "action", "dag_id", "run_id", "details", "words"))
# A run's own note has an empty `task_id`.
NOTES = Table("notes", _INSTANCE, ("text", "author", "at", "words"))
# The unfinished runs that have missed an SLA or a deadline, with the first that each missed.
LATE_RUNS = Table("late_runs", ("run",), ("at", "what"))
# A row for each minute in which work ended or waited. Rows are added to by a statement, so only the key is named.
ACTIVITY = Table("activity", ("at",))
DAG_ASSETS = Table("dag_assets", ("dag_id",), ("links",), sensitive=("links",))
REPLIES = Table("replies", ("id",), fixed=("at", "reply"), sensitive=("reply",))
# The leases of the processes that work beside the leader, and the attempts that those own.
PROCESSES = Table("processes", ("id",), fixed=("beat", "sent", "edition", "seen_at", "profile"))
ASSIGNMENTS = Table("assignments", ("run", "id"), fixed=("task_id", "map_index", "try_number", "process", "slots"))
# What is deleted along with a run.
BY_RUN = (
    TASKS,
    LARGE_XCOMS,
    TRIES,
    WAITS,
    CALLBACKS,
    LOGS,
    INPUT_REQUESTS,
    MESSAGES,
    UPDATES,
    SIGNAL_CLAIMS,
    ITERATION_STARTS,
    KEPT_VALUES,
    HELD_RUNS,
    ASSIGNMENTS,
    NOTES,
    LATE_RUNS,
    RUN_LABELS,
    DELAYED_RUNS,
    ABSORBED_TRIGGERS,
)


def pending_statements(version: int, where: str, **words: str) -> list[str]:
    """The statements that bring a store at `version` up to date, to be run in one transaction."""
    if version > len(MIGRATIONS):
        raise SchemaTooNew(
            f"{where} uses schema {version}, but this aioflow understands up to {len(MIGRATIONS)}. "
            "Upgrade aioflow, or point it at another database. Nothing was changed."
        )
    return [statement.format(**words) for script in MIGRATIONS[version:] for statement in script.split(";")]
