-- One row for each message that has been dealt with. Times are Unix microseconds.
CREATE TABLE IF NOT EXISTS {table} (
    id binary(32) PRIMARY KEY,
    expires_at bigint NOT NULL,
    INDEX expiry (expires_at)
) ENGINE = InnoDB;

-- One row for each parked key. due_at is null until the key is redriven.
CREATE TABLE IF NOT EXISTS {table_keys} (
    id binary(32) PRIMARY KEY,
    subscription binary(32) NOT NULL,
    topic text NOT NULL,
    group_name text NOT NULL,
    message_key longblob NOT NULL,
    last_seq bigint NOT NULL,
    due_at bigint,
    INDEX due (subscription, due_at)
) ENGINE = InnoDB, CHARACTER SET utf8mb4;

-- The messages of parked keys. One that has failed is held, and stops a redrive.
CREATE TABLE IF NOT EXISTS {table_parked} (
    id binary(32) PRIMARY KEY,
    key_id binary(32) NOT NULL,
    seq bigint NOT NULL,
    held smallint NOT NULL,
    parked_at bigint NOT NULL,
    message_id text NOT NULL,
    history text NOT NULL,
    envelope longblob NOT NULL,
    body longblob NOT NULL,
    UNIQUE INDEX key_order (key_id, seq)
) ENGINE = InnoDB, CHARACTER SET utf8mb4;
