-- Version 1

CREATE TABLE IF NOT EXISTS "ferry_outbox_schema" (version integer NOT NULL PRIMARY KEY);

CREATE TABLE "ferry_outbox" (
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

CREATE INDEX "ferry_outbox_ready" ON "ferry_outbox" (shard, seq) WHERE state = 'ready';

CREATE INDEX "ferry_outbox_requeued" ON "ferry_outbox" (COALESCE(place, seq)) WHERE state = 'ready' AND requeued;

CREATE INDEX "ferry_outbox_held" ON "ferry_outbox" (key_hash, COALESCE(place, seq)) WHERE state = 'held';

CREATE INDEX "ferry_outbox_parked" ON "ferry_outbox" (seq) WHERE state = 'parked';

CREATE INDEX "ferry_outbox_wake" ON "ferry_outbox" (wake_at) WHERE wake_at IS NOT NULL;

CREATE UNIQUE INDEX "ferry_outbox_blocks" ON "ferry_outbox" (blocks) WHERE blocks IS NOT NULL;

CREATE TABLE "ferry_outbox_relays" (
    relay      text PRIMARY KEY,
    expires_at bigint NOT NULL
);

CREATE TABLE "ferry_outbox_leases" (
    shard      smallint PRIMARY KEY,
    token      text NOT NULL DEFAULT '',
    expires_at bigint NOT NULL DEFAULT 0
);

INSERT INTO "ferry_outbox_leases" (shard) VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9), (10), (11), (12), (13), (14), (15);

INSERT INTO "ferry_outbox_schema" (version) VALUES (1);

-- Rows

INSERT INTO ferry_outbox (seq, due_at, wake_at, key_hash, blocks, place, attempts, shard, requeued, state, id, topic, "key", type, error, envelope, payload) OVERRIDING SYSTEM VALUE VALUES
(1, 1577934298857303, NULL, 931889820412585579, 931889820412585579, NULL, 1, 11, false, 'parked', 'stuck-1', 'shop.orders', 'stuck', '', 'rejected: memory: the topic "shop.orders" does not exist: set Config.Provision to create it', '\x010107737475636b2d310473686f70000005737475636b0000000000caf6eae00b06ffdb8ff9ce0300ffdb8ff9ce030000', NULL),
(2, 1577934298912165, NULL, 931889820412585579, NULL, NULL, 0, 11, false, 'held', 'stuck-2', 'shop.orders', 'stuck', '', NULL, '\x010107737475636b2d320473686f70000005737475636b0000000000caf6eae00b06ffdb8ff9ce0300ffdb8ff9ce030000', NULL),
(3, 1577934298950714, NULL, -1428450508184472843, NULL, NULL, 0, 5, false, 'ready', 'full', 'shop.orders', 'customer-7', 'order.placed', NULL, '\x01000466756c6c0473686f700c6f726465722e706c6163656401320a637573746f6d65722d370665752e6e657704666c6f77056361757365046f6e6365106170706c69636174696f6e2f6a736f6ecaf6eae00b06eaaeebe00b06cacaaeaedf0106010674656e616e740461636d65', '\x7b2263656e7473223a3530307d'),
(4, 1577934298950714, NULL, -2587752151648359675, NULL, NULL, 0, 5, false, 'ready', 'awkward', 'shop.orders', 'ключ 😀', '', NULL, '\x01000761776b776172640a6120226222203130302500000dd0bad0bbd18ed18720f09f98800000000000caf6eae00b06ffdb8ff9ce0300ffdb8ff9ce03000603686f70013103686f7001320563655f6964046d696e6505627974657304c3a900ff05626c616e6b0004626f647903263d2b', '\x00ff0a'),
(5, 1577934298950714, NULL, 5071609321821632864, NULL, NULL, 0, 0, false, 'ready', 'tombstone', 'shop.orders', 'gone', '', NULL, '\x010109746f6d6273746f6e650473686f70000004676f6e650000000000caf6eae00b06ffdb8ff9ce0300ffdb8ff9ce030000', NULL),
(6, 1577934298950714, NULL, 6997661120530453835, NULL, NULL, 0, 11, false, 'ready', 'empty', 'shop.orders', 'blank', '', NULL, '\x010005656d7074790473686f70000005626c616e6b0000000000caf6eae00b06ffdb8ff9ce0300ffdb8ff9ce030000', '\x'),
(7, 29348103845000001, 29348103845000001, NULL, NULL, NULL, 0, 3, false, 'scheduled', 'scheduled', 'shop.orders', '', '', NULL, '\x0101097363686564756c65640473686f700000000000000000caf6eae00b06ca9ac4d4da0106ffdb8ff9ce030000', NULL);

ALTER TABLE ferry_outbox ALTER seq RESTART WITH 8;
