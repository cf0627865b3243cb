-- One row for each saga. Times are Unix microseconds: due_at is when it next acts
-- unbidden, and expires_at when one that has ended is deleted.
CREATE TABLE {table} (
    name text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    status text NOT NULL,
    progress text NOT NULL,
    state text NOT NULL,
    due_at bigint,
    expires_at bigint,
    PRIMARY KEY (name, id)
);
CREATE INDEX {bare_due} ON {table} (name, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX {bare_expiry} ON {table} (name, expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX {bare_status} ON {table} (name, status, id);
