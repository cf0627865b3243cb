CREATE TABLE {table} (
    seq      INTEGER PRIMARY KEY AUTOINCREMENT,
    due_at   INTEGER NOT NULL,
    wake_at  INTEGER,
    key_hash INTEGER,
    blocks   INTEGER,
    attempts INTEGER NOT NULL DEFAULT 0,
    shard    INTEGER NOT NULL,
    requeued INTEGER NOT NULL DEFAULT FALSE,
    state    TEXT NOT NULL,
    id       TEXT NOT NULL,
    topic    TEXT NOT NULL,
    "key"    TEXT NOT NULL,
    type     TEXT NOT NULL,
    error    TEXT,
    envelope BLOB NOT NULL,
    payload  BLOB
);

CREATE INDEX {table_ready} ON {bare} (shard, seq) WHERE state = 'ready';
CREATE INDEX {table_held} ON {bare} (key_hash) WHERE state = 'held';
CREATE INDEX {table_parked} ON {bare} (seq) WHERE state = 'parked';
CREATE INDEX {table_wake} ON {bare} (wake_at) WHERE wake_at IS NOT NULL;
CREATE UNIQUE INDEX {table_blocks} ON {bare} (blocks) WHERE blocks IS NOT NULL;

CREATE TABLE {table_relays} (
    relay      TEXT PRIMARY KEY,
    expires_at INTEGER NOT NULL
);

CREATE TABLE {table_leases} (
    shard      INTEGER PRIMARY KEY,
    token      TEXT NOT NULL DEFAULT '',
    expires_at INTEGER NOT NULL DEFAULT 0
);

INSERT INTO {table_leases} (shard) VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9), (10), (11), (12), (13), (14), (15);
