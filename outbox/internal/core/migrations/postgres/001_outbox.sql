CREATE TABLE {table} (
    seq      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    due_at   bigint NOT NULL,
    wake_at  bigint,
    key_hash bigint,
    blocks   bigint,
    place    bigint,
    attempts integer NOT NULL DEFAULT 0,
    shard    smallint NOT NULL,
    requeued boolean NOT NULL DEFAULT FALSE,
    state    text NOT NULL,
    id       text NOT NULL,
    topic    text NOT NULL,
    key      text NOT NULL,
    type     text NOT NULL,
    error    text,
    envelope bytea NOT NULL,
    payload  bytea
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000);

CREATE INDEX {bare_ready} ON {table} (shard, seq) WHERE state = 'ready';
CREATE INDEX {bare_requeued} ON {table} (COALESCE(place, seq)) WHERE state = 'ready' AND requeued;
CREATE INDEX {bare_held} ON {table} (key_hash, COALESCE(place, seq)) WHERE state = 'held';
CREATE INDEX {bare_parked} ON {table} (seq) WHERE state = 'parked';
CREATE INDEX {bare_wake} ON {table} (wake_at) WHERE wake_at IS NOT NULL;
CREATE UNIQUE INDEX {bare_blocks} ON {table} (blocks) WHERE blocks IS NOT NULL;

CREATE TABLE {table_relays} (
    relay      text PRIMARY KEY,
    expires_at bigint NOT NULL
);

CREATE TABLE {table_leases} (
    shard      smallint PRIMARY KEY,
    token      text NOT NULL DEFAULT '',
    expires_at bigint NOT NULL DEFAULT 0
);

INSERT INTO {table_leases} (shard) VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9), (10), (11), (12), (13), (14), (15);
