-- Version 1

CREATE TABLE IF NOT EXISTS "ferry_outbox_schema" (version integer NOT NULL PRIMARY KEY);

CREATE TABLE "ferry_outbox" (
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

CREATE INDEX "ferry_outbox_ready" ON "ferry_outbox" (shard, seq) WHERE state = 'ready';

CREATE INDEX "ferry_outbox_held" ON "ferry_outbox" (key_hash) WHERE state = 'held';

CREATE INDEX "ferry_outbox_parked" ON "ferry_outbox" (seq) WHERE state = 'parked';

CREATE INDEX "ferry_outbox_wake" ON "ferry_outbox" (wake_at) WHERE wake_at IS NOT NULL;

CREATE UNIQUE INDEX "ferry_outbox_blocks" ON "ferry_outbox" (blocks) WHERE blocks IS NOT NULL;

CREATE TABLE "ferry_outbox_relays" (
    relay      TEXT PRIMARY KEY,
    expires_at INTEGER NOT NULL
);

CREATE TABLE "ferry_outbox_leases" (
    shard      INTEGER PRIMARY KEY,
    token      TEXT NOT NULL DEFAULT '',
    expires_at INTEGER NOT NULL DEFAULT 0
);

INSERT INTO "ferry_outbox_leases" (shard) VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9), (10), (11), (12), (13), (14), (15);

INSERT INTO "ferry_outbox_schema" (version) VALUES (1);

-- Rows

INSERT INTO ferry_outbox (seq, due_at, wake_at, key_hash, blocks, attempts, shard, requeued, state, id, topic, "key", type, error, envelope, payload) VALUES
(1, 1577934298527002, NULL, 931889820412585579, 931889820412585579, 1, 11, 0, 'parked', 'stuck-1', 'shop.orders', 'stuck', '', 'rejected: memory: the topic "shop.orders" does not exist: set Config.Provision to create it', X'010107737475636b2d310473686f70000005737475636b0000000000caf6eae00b06ffdb8ff9ce0300ffdb8ff9ce030000', NULL),
(2, 1577934298608997, NULL, 931889820412585579, NULL, 0, 11, 0, 'held', 'stuck-2', 'shop.orders', 'stuck', '', NULL, X'010107737475636b2d320473686f70000005737475636b0000000000caf6eae00b06ffdb8ff9ce0300ffdb8ff9ce030000', NULL),
(3, 1577934298648989, NULL, -1428450508184472843, NULL, 0, 5, 0, 'ready', 'full', 'shop.orders', 'customer-7', 'order.placed', NULL, X'01000466756c6c0473686f700c6f726465722e706c6163656401320a637573746f6d65722d370665752e6e657704666c6f77056361757365046f6e6365106170706c69636174696f6e2f6a736f6ecaf6eae00b06eaaeebe00b06cacaaeaedf0106010674656e616e740461636d65', X'7b2263656e7473223a3530307d'),
(4, 1577934298648989, NULL, -2587752151648359675, NULL, 0, 5, 0, 'ready', 'awkward', 'shop.orders', 'ключ 😀', '', NULL, X'01000761776b776172640a6120226222203130302500000dd0bad0bbd18ed18720f09f98800000000000caf6eae00b06ffdb8ff9ce0300ffdb8ff9ce03000603686f70013103686f7001320563655f6964046d696e6505627974657304c3a900ff05626c616e6b0004626f647903263d2b', X'00ff0a'),
(5, 1577934298648989, NULL, 5071609321821632864, NULL, 0, 0, 0, 'ready', 'tombstone', 'shop.orders', 'gone', '', NULL, X'010109746f6d6273746f6e650473686f70000004676f6e650000000000caf6eae00b06ffdb8ff9ce0300ffdb8ff9ce030000', NULL),
(6, 1577934298648989, NULL, 6997661120530453835, NULL, 0, 11, 0, 'ready', 'empty', 'shop.orders', 'blank', '', NULL, X'010005656d7074790473686f70000005626c616e6b0000000000caf6eae00b06ffdb8ff9ce0300ffdb8ff9ce030000', X''),
(7, 29348103845000001, 29348103845000001, NULL, NULL, 0, 3, 0, 'scheduled', 'scheduled', 'shop.orders', '', '', NULL, X'0101097363686564756c65640473686f700000000000000000caf6eae00b06ca9ac4d4da0106ffdb8ff9ce030000', NULL);
