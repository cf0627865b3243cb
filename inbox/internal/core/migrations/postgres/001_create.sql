-- One row for each message that has been dealt with. Times are Unix microseconds.
CREATE TABLE {table} (
    id bytea PRIMARY KEY,
    expires_at bigint NOT NULL
);
CREATE INDEX {bare_expiry} ON {table} (expires_at);

-- One row for each parked key. due_at is null until the key is redriven.
CREATE TABLE {table_keys} (
    id bytea PRIMARY KEY,
    subscription bytea NOT NULL,
    topic text NOT NULL,
    group_name text NOT NULL,
    message_key bytea NOT NULL,
    last_seq bigint NOT NULL,
    due_at bigint
);
CREATE INDEX {bare_keys_due} ON {table_keys} (subscription, due_at);

-- The messages of parked keys. One that has failed is held, and stops a redrive.
CREATE TABLE {table_parked} (
    id bytea PRIMARY KEY,
    key_id bytea NOT NULL,
    seq bigint NOT NULL,
    held smallint NOT NULL,
    parked_at bigint NOT NULL,
    message_id text NOT NULL,
    history text NOT NULL,
    envelope bytea NOT NULL,
    body bytea NOT NULL
);
CREATE UNIQUE INDEX {bare_parked_order} ON {table_parked} (key_id, seq);
