"""The tables, as migrations that are only ever appended to. Postgres gets them through `dialect`."""

from reinlog.errors import StoreError
from reinlog.journal.store import SpendKey, Spent

APPLICATION_ID = int.from_bytes(b"rnlg")

# An event's row id is its session's key in the high bits and its position in the low ones. One b-tree then keeps
# each session together and in order, and an append touches no index.
SEQ_BITS = 24
MEMORY_SEQ_BITS = 32

MIGRATIONS = [
    [
        """CREATE TABLE sessions (
            key INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, user TEXT, agent TEXT,
            created_at INTEGER NOT NULL, updated_at INTEGER NOT NULL,
            status TEXT NOT NULL DEFAULT 'running', title TEXT NOT NULL DEFAULT '',
            turns INTEGER NOT NULL DEFAULT 0, cost_usd TEXT,
            epoch INTEGER NOT NULL DEFAULT 0, owner TEXT, expires_at INTEGER, parent INTEGER,
            words TEXT NOT NULL DEFAULT '')""",
        "CREATE INDEX sessions_by_parent ON sessions (parent) WHERE parent IS NOT NULL",
        "CREATE INDEX sessions_by_user ON sessions (user) WHERE user IS NOT NULL",
        "CREATE INDEX sessions_by_expiry ON sessions (expires_at) WHERE expires_at IS NOT NULL",
        "CREATE TABLE events (id INTEGER PRIMARY KEY, body TEXT NOT NULL)",
        "CREATE TABLE inbox (id INTEGER PRIMARY KEY AUTOINCREMENT, session INTEGER NOT NULL, body TEXT NOT NULL)",
        "CREATE INDEX inbox_by_session ON inbox (session)",
        "CREATE TABLE blobs (hash TEXT PRIMARY KEY, data BLOB NOT NULL)",
        "CREATE TABLE blob_uses (session INTEGER, hash TEXT, PRIMARY KEY (session, hash)) WITHOUT ROWID",
        "CREATE INDEX blob_uses_by_hash ON blob_uses (hash)",
        # Running totals, so that a cost report reads no journal, and outlives the sessions that were pruned.
        """CREATE TABLE spend (
            day TEXT, agent TEXT, model TEXT, tools TEXT, band INTEGER,
            calls INTEGER, cost INTEGER, unconfirmed INTEGER, unpriced INTEGER, saved INTEGER, wasted INTEGER,
            input INTEGER, output INTEGER, cache_read INTEGER, cache_write INTEGER, cache_write_1h INTEGER,
            web_searches INTEGER, PRIMARY KEY (day, agent, model, tools, band)) WITHOUT ROWID""",
        # Calls in flight under a daily cap. After a crash, one stays counted for its day.
        "CREATE TABLE holds (session INTEGER PRIMARY KEY, day TEXT, agent TEXT, amount INTEGER, owner TEXT)",
        """CREATE TABLE resources (
            position INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, kind TEXT NOT NULL,
            created_at INTEGER NOT NULL, parent TEXT NOT NULL, tag TEXT NOT NULL, state TEXT NOT NULL,
            number INTEGER NOT NULL, session TEXT, revision INTEGER NOT NULL, body TEXT NOT NULL)""",
        "CREATE INDEX resources_by_kind ON resources (kind)",
        "CREATE INDEX resources_by_parent ON resources (kind, parent)",
        "CREATE INDEX resources_by_tag ON resources (kind, tag)",
        "CREATE INDEX resources_by_state ON resources (kind, state)",
        "CREATE INDEX resources_by_session ON resources (session) WHERE session IS NOT NULL",
        # Where a session's memories are, perhaps in another file. A link outlives its session until they are erased.
        """CREATE TABLE memory_links (
            origin TEXT, store TEXT, session INTEGER, PRIMARY KEY (origin, store)) WITHOUT ROWID""",
        "CREATE INDEX memory_links_by_session ON memory_links (session)",
        """CREATE TABLE memory_settings (
            id TEXT NOT NULL, embedder TEXT NOT NULL, generation INTEGER NOT NULL, dimensions INTEGER NOT NULL,
            vectors TEXT NOT NULL)""",
        # A process that has cached a space catches up from `last_seq`, and starts again when `epoch` changes.
        """CREATE TABLE memory_spaces (
            key INTEGER PRIMARY KEY AUTOINCREMENT, namespace TEXT NOT NULL, owner TEXT NOT NULL,
            last_seq INTEGER NOT NULL DEFAULT 0, epoch INTEGER NOT NULL DEFAULT 0, UNIQUE (owner, namespace))""",
        # As with events, `row` is the space's key in the high bits and a position in the low ones.
        """CREATE TABLE memories (
            row INTEGER PRIMARY KEY, space INTEGER NOT NULL, generation INTEGER NOT NULL, lineage INTEGER,
            replaced_at INTEGER, id TEXT NOT NULL, kind TEXT NOT NULL, at INTEGER NOT NULL, origin TEXT,
            edition INTEGER, digest INTEGER, thread INTEGER NOT NULL, speaker TEXT NOT NULL, day INTEGER NOT NULL,
            traits INTEGER NOT NULL, metadata TEXT NOT NULL, words BLOB NOT NULL, vector BLOB, text TEXT NOT NULL)""",
        "CREATE INDEX memories_by_id ON memories (space, id)",
        "CREATE INDEX memories_by_origin ON memories (origin, space, edition) WHERE origin IS NOT NULL",
        "CREATE INDEX memories_by_lineage ON memories (lineage) WHERE lineage IS NOT NULL",
        "CREATE INDEX memories_by_digest ON memories (space, digest) WHERE digest IS NOT NULL",
        "CREATE INDEX memories_without_vector ON memories (space) WHERE vector IS NULL",
        "CREATE TABLE memory_removals (row INTEGER PRIMARY KEY, removed INTEGER NOT NULL)",
        "CREATE TABLE memory_outbox (id INTEGER PRIMARY KEY AUTOINCREMENT, row INTEGER NOT NULL)",
    ],
]
FORMAT_VERSION = len(MIGRATIONS)

_SUMS = ", ".join(f"{name} = spend.{name} + excluded.{name}" for name in Spent._fields)
_SLOTS = ", ".join("?" for _ in SpendKey._fields + Spent._fields)
INSERT_SPEND = f"INSERT INTO spend VALUES ({_SLOTS})"
ADD_SPEND = f"{INSERT_SPEND} ON CONFLICT ({', '.join(SpendKey._fields)}) DO UPDATE SET {_SUMS}"


def check_version(store: object, version: int) -> int:
    if version > FORMAT_VERSION:
        raise StoreError(
            f"The store {store} has format version {version}, newer than this reinlog's "
            f"({FORMAT_VERSION}). Upgrade reinlog to open it."
        )
    return version
