-- One row for each message that has been dealt with. Times are Unix microseconds.
CREATE TABLE {table} (
    id blob NOT NULL PRIMARY KEY,
    expires_at integer NOT NULL
) WITHOUT ROWID;
CREATE INDEX {table_expiry} ON {bare} (expires_at);

-- One row for each parked key. due_at is null until the key is redriven.
CREATE TABLE {table_keys} (
    id blob NOT NULL PRIMARY KEY,
    subscription blob NOT NULL,
    topic text NOT NULL,
    group_name text NOT NULL,
    message_key blob,
    last_seq integer NOT NULL,
    due_at integer
);
CREATE INDEX {table_keys_due} ON {bare_keys} (subscription, due_at);

-- The messages of parked keys. One that has failed is held, and stops a redrive.
CREATE TABLE {table_parked} (
    id blob NOT NULL PRIMARY KEY,
    key_id blob NOT NULL,
    seq integer NOT NULL,
    held integer NOT NULL,
    parked_at integer NOT NULL,
    message_id text NOT NULL,
    history text NOT NULL,
    envelope blob NOT NULL,
    body blob
);
CREATE UNIQUE INDEX {table_parked_order} ON {bare_parked} (key_id, seq);
