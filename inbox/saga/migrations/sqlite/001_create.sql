-- One row for each saga. Times are Unix microseconds: due_at is when it next acts
-- unbidden, and expires_at when one that has ended is deleted.
CREATE TABLE {table} (
    name text NOT NULL,
    id text NOT NULL,
    status text NOT NULL,
    progress text NOT NULL,
    state text NOT NULL,
    due_at integer,
    expires_at integer,
    PRIMARY KEY (name, id)
);
CREATE INDEX {table_due} ON {bare} (name, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX {table_expiry} ON {bare} (name, expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX {table_status} ON {bare} (name, status, id);
