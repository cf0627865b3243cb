-- Version 1

CREATE TABLE IF NOT EXISTS "ferry_inbox_schema" (version integer NOT NULL PRIMARY KEY);

-- One row for each message that has been dealt with. Times are Unix microseconds.
CREATE TABLE "ferry_inbox" (
    id bytea PRIMARY KEY,
    expires_at bigint NOT NULL
);

CREATE INDEX "ferry_inbox_expiry" ON "ferry_inbox" (expires_at);

-- One row for each parked key. due_at is null until the key is redriven.
CREATE TABLE "ferry_inbox_keys" (
    id bytea PRIMARY KEY,
    subscription bytea NOT NULL,
    topic text NOT NULL,
    group_name text NOT NULL,
    message_key bytea NOT NULL,
    last_seq bigint NOT NULL,
    due_at bigint
);

CREATE INDEX "ferry_inbox_keys_due" ON "ferry_inbox_keys" (subscription, due_at);

-- The messages of parked keys. One that has failed is held, and stops a redrive.
CREATE TABLE "ferry_inbox_parked" (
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

CREATE UNIQUE INDEX "ferry_inbox_parked_order" ON "ferry_inbox_parked" (key_id, seq);

INSERT INTO "ferry_inbox_schema" (version) VALUES (1);

-- Rows

INSERT INTO ferry_inbox (id, expires_at) VALUES
('\x61776b7761726481fadeec4aee052cfde4e33a22c29e8daadcf58e99b7e749d1', 9682515599273322),
('\x656d7074790cbf812a22c4f230b3a75100ab01f3fe506d7e73e539d2d24b2cab', 9682515599272147),
('\x66756c6cab76ad84c62914219317d72f8e278dcfb08bb32e944d9dd03e108436', 9682515599289474),
('\x6c65747465725735b93dc1cd320c0a38f115dda8685758959d3ed2ee7ead1c14', 9682515599265454),
('\x70616964c39ee8cf53699c3aa0b55902ee938eee9f1b334f7de94d329cbdf562', 9682515599255994),
('\x726566756e646564c0be2e91df08a38ce62eef9b62f5e0404a191a49763db50d', 9682515599263831),
('\x726566756e64e709cce757be5d8913466a9a856497830c0bd09cdd341c044f27', 9682515599263831),
('\x7365636f6e64e0119fb599d5156e4c7915ddb2e085d888db45c5bac5da4df8ab', 9682515599309465),
('\x746f6d6273746f6e65feba1871b750452fed505c840fa034a84cbe37d635298f', 9682515599270597);

INSERT INTO ferry_inbox_keys (id, subscription, topic, group_name, message_key, last_seq, due_at) VALUES
('\x4cfffc57728acbd8c63fc92fb264d166c2a87afb1c7d5534ac79246f5c85a2c3', '\xae741e6f3b9e0b5c7796e4880adf1d7ac6b3327eb47b622bb14427539a61d1ac', 'shop.orders', 'billing', '\x626c616e6b', 1, NULL),
('\x7a1b100d181cf170e2ea9ecf96d7845be4fffaab40f84f06222f25f34b48837c', '\xae741e6f3b9e0b5c7796e4880adf1d7ac6b3327eb47b622bb14427539a61d1ac', 'shop.orders', 'billing', '\xd0bad0bbd18ed18720f09f9880', 1, NULL),
('\x937846959bb013ece67bef6d55f35560a7f44df306af50f0b6d253937d518cd9', '\xae741e6f3b9e0b5c7796e4880adf1d7ac6b3327eb47b622bb14427539a61d1ac', 'shop.orders', 'billing', '\x637573746f6d65722d37', 2, NULL),
('\xa9e35124a6e6fd488a020d05d2dbf61706e9c1006615595f9779eb9847307e58', '\xae741e6f3b9e0b5c7796e4880adf1d7ac6b3327eb47b622bb14427539a61d1ac', 'shop.orders', 'billing', '\x676f6e65', 1, NULL);

INSERT INTO ferry_inbox_parked (id, key_id, seq, held, parked_at, message_id, history, envelope, body) VALUES
('\x61776b7761726481fadeec4aee052cfde4e33a22c29e8daadcf58e99b7e749d1', '\x7a1b100d181cf170e2ea9ecf96d7845be4fffaab40f84f06222f25f34b48837c', 1, 1, 1577934299283288, 'awkward', '{"partition":2,"offset":0,"stored":1577934299191335,"first_failed":1577934299271652,"last_failed":1577934299271652,"attempts":1,"error":"declined","stack":"main.bill"}', '\x01000761776b776172640a6120226222203130302500000dd0bad0bbd18ed18720f09f98800000000000caf6eae00b06ffdb8ff9ce0300ffdb8ff9ce03000603686f70013103686f7001320563655f6964046d696e6505627974657304c3a900ff05626c616e6b0004626f647903263d2b', '\x00ff0a'),
('\x656d7074790cbf812a22c4f230b3a75100ab01f3fe506d7e73e539d2d24b2cab', '\x4cfffc57728acbd8c63fc92fb264d166c2a87afb1c7d5534ac79246f5c85a2c3', 1, 1, 1577934299287054, 'empty', '{"partition":1,"offset":2,"stored":1577934299191335,"first_failed":1577934299255399,"last_failed":1577934299255399,"attempts":1,"error":"declined","stack":"main.bill"}', '\x010005656d7074790473686f70000005626c616e6b0000000000caf6eae00b06ffdb8ff9ce0300ffdb8ff9ce030000', '\x'),
('\x66756c6cab76ad84c62914219317d72f8e278dcfb08bb32e944d9dd03e108436', '\x937846959bb013ece67bef6d55f35560a7f44df306af50f0b6d253937d518cd9', 1, 1, 1577934299298964, 'full', '{"partition":1,"offset":0,"stored":1577934299191335,"first_failed":1577934299280957,"last_failed":1577934299280957,"attempts":1,"error":"declined","stack":"main.bill"}', '\x01000466756c6c0473686f700c6f726465722e706c6163656401320a637573746f6d65722d370665752e6e657704666c6f77056361757365046f6e6365106170706c69636174696f6e2f6a736f6ecaf6eae00b06eaaeebe00b06cacaaeaedf0106010674656e616e740461636d65', '\x7b2263656e7473223a3530307d'),
('\x7365636f6e64e0119fb599d5156e4c7915ddb2e085d888db45c5bac5da4df8ab', '\x937846959bb013ece67bef6d55f35560a7f44df306af50f0b6d253937d518cd9', 2, 0, 1577934299310520, 'second', '{"partition":1,"offset":1,"stored":1577934299191335}', '\x0101067365636f6e640473686f7000000a637573746f6d65722d370000000000caf6eae00b06ffdb8ff9ce0300ffdb8ff9ce030000', '\x'),
('\x746f6d6273746f6e65feba1871b750452fed505c840fa034a84cbe37d635298f', '\xa9e35124a6e6fd488a020d05d2dbf61706e9c1006615595f9779eb9847307e58', 1, 1, 1577934299277782, 'tombstone', '{"partition":2,"offset":1,"stored":1577934299191335,"first_failed":1577934299264574,"last_failed":1577934299264574,"attempts":1,"error":"declined","stack":"main.bill"}', '\x010109746f6d6273746f6e650473686f70000004676f6e650000000000caf6eae00b06ffdb8ff9ce0300ffdb8ff9ce030000', '\x');
