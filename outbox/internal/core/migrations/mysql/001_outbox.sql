CREATE TABLE IF NOT EXISTS {table} (
    seq      bigint NOT NULL AUTO_INCREMENT PRIMARY KEY,
    due_at   bigint NOT NULL,
    wake_at  bigint,
    key_hash bigint,
    blocks   bigint,
    attempts int NOT NULL DEFAULT 0,
    shard    smallint NOT NULL,
    requeued boolean NOT NULL DEFAULT FALSE,
    state    varchar(16) NOT NULL,
    id       text NOT NULL,
    topic    varchar(255) NOT NULL,
    `key`    text NOT NULL,
    type     text NOT NULL,
    error    text,
    envelope longblob NOT NULL,
    payload  longblob,
    INDEX ready (state, shard, seq),
    INDEX held (key_hash, state),
    INDEX wake (wake_at),
    UNIQUE INDEX blocks (blocks)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS {table_relays} (
    relay      varchar(64) NOT NULL PRIMARY KEY,
    expires_at bigint NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS {table_leases} (
    shard      smallint NOT NULL PRIMARY KEY,
    token      varchar(64) NOT NULL DEFAULT '',
    expires_at bigint NOT NULL DEFAULT 0
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

INSERT IGNORE INTO {table_leases} (shard) VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9), (10), (11), (12), (13), (14), (15);
