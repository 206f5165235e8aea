"""The SQLite tables, as migrations that are only ever appended to."""

APPLICATION_ID = int.from_bytes(b"rnlg")

# An event's row id is its session's key in the high bits and its position in the low ones. One b-tree then keeps
# each session together and in order, and an append touches no index.
SEQ_BITS = 24

MIGRATIONS = [
    [
        """CREATE TABLE sessions (
            key INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, user TEXT, agent TEXT,
            created_at INTEGER NOT NULL, updated_at INTEGER NOT NULL,
            status TEXT NOT NULL DEFAULT 'running', title TEXT NOT NULL DEFAULT '',
            turns INTEGER NOT NULL DEFAULT 0, cost_usd TEXT,
            epoch INTEGER NOT NULL DEFAULT 0, owner TEXT, expires_at INTEGER)""",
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
            calls INTEGER, cost INTEGER, unconfirmed INTEGER, unpriced INTEGER, input INTEGER, output INTEGER,
            cache_read INTEGER, cache_write INTEGER, cache_write_1h INTEGER, web_searches INTEGER,
            PRIMARY KEY (day, agent, model, tools, band)) WITHOUT ROWID""",
    ],
]
FORMAT_VERSION = len(MIGRATIONS)
