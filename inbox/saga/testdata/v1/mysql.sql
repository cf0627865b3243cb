-- Version 1

CREATE TABLE IF NOT EXISTS `ferry_saga_schema` (version integer NOT NULL PRIMARY KEY);

-- One row for each saga. Times are Unix microseconds: due_at is when it next acts
-- unbidden, and expires_at when one that has ended is deleted.
CREATE TABLE IF NOT EXISTS `ferry_saga` (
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

INSERT INTO `ferry_saga_schema` (version) VALUES (1);

-- Rows

INSERT INTO ferry_saga (name, id, status, progress, state, due_at, expires_at) VALUES
('order', 'compensated', 'compensated', '{"steps":[{"name":"pay","do":"failed"},{"name":"ship"}],"current":-1,"undoing":true,"cause":"pay failed: declined"}', '{"Cents":500}', NULL, 1801107599895502),
('order', 'completed', 'completed', '{"steps":[{"name":"pay","do":"done"},{"name":"ship","do":"done"}],"current":-1}', '{"Cents":500}', NULL, 1801107599891508),
('order', 'late', 'compensating', '{"steps":[{"name":"pay","do":"sent","commands":["refund-late"]},{"name":"ship"}],"current":0,"undoing":true,"attempts":1,"waiting":true,"cause":"cancelled: asked"}', '{"Cents":500}', 1798519199913103, NULL),
('order', 'running', 'running', '{"steps":[{"name":"pay","do":"sent"},{"name":"ship"}],"current":0,"attempts":1,"waiting":true}', '{"Cents":500}', 1798519199868606, NULL),
('order', 'stuck', 'stuck', '{"steps":[{"name":"pay","do":"sent","commands":["refund-stuck","refund-stuck"]},{"name":"ship"}],"current":0,"undoing":true,"attempts":2,"cause":"cancelled: asked","error":"refused"}', '{"Cents":500}', NULL, NULL),
('order', 'undoing', 'compensating', '{"steps":[{"name":"pay","do":"done"},{"name":"ship","do":"sent","undone":true,"commands":["recall-undoing"]}],"current":0,"undoing":true,"attempts":1,"waiting":true,"cause":"cancelled: asked"}', '{"Cents":500}', 1798519199909488, NULL),
('order', 'void', 'compensating', '{"steps":[{"name":"pay","do":"done","void":["refund-void"]},{"name":"ship"}],"current":0,"undoing":true,"attempts":1,"waiting":true,"cause":"cancelled: asked"}', '{"Cents":500}', 1798519199925761, NULL);
