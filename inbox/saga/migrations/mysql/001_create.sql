-- One row for each saga. Times are Unix microseconds: due_at is when it next acts
-- unbidden, and expires_at when one that has ended is deleted.
CREATE TABLE IF NOT EXISTS {table} (
    name varbinary(255) NOT NULL,
    id varbinary(255) NOT NULL,
    status varchar(16) NOT NULL,
    progress longtext NOT NULL,
    state longtext NOT NULL,
    due_at bigint,
    expires_at bigint,
    PRIMARY KEY (name, id),
    INDEX due (name, due_at),
    INDEX expiry (name, expires_at),
    INDEX by_status (name, status, id)
) ENGINE = InnoDB, CHARACTER SET utf8mb4;
