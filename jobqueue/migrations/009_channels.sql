-- A message is a row of _staged from its sender's commit until the sequencer delivers it.
-- One that is to be kept is then a row of _published, until retention removes it.

CREATE SEQUENCE pgherald._message_ids AS bigint CACHE 1; -- a cache would break the order between sessions
CREATE SEQUENCE pgherald._delivered AS bigint MINVALUE 0; -- a counter for metrics, which leaves no dead rows

CREATE TABLE pgherald._staged (
    id        bigint PRIMARY KEY,
    staged_at timestamptz NOT NULL,
    keep      boolean NOT NULL,
    channel   text COLLATE "C" NOT NULL,
    payload   text COLLATE "C" NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000,
        autovacuum_vacuum_cost_delay = 0, vacuum_index_cleanup = on, vacuum_truncate = false);
CREATE INDEX _staged_channel ON pgherald._staged (channel, id);

-- A channel's row outlives its messages, so that no position is given twice.
CREATE TABLE pgherald._channels (
    last_pos     bigint NOT NULL,
    pruned_pos   bigint NOT NULL DEFAULT 0, -- _published holds every position after this one
    published_at timestamptz NOT NULL,
    channel      text COLLATE "C" PRIMARY KEY
) WITH (fillfactor = 70);

CREATE TABLE pgherald._published (
    pos          bigint NOT NULL,
    published_at timestamptz NOT NULL,
    channel      text COLLATE "C" NOT NULL,
    payload      text NOT NULL,
    PRIMARY KEY (channel, pos)
) WITH (autovacuum_vacuum_scale_factor = 0.05);
CREATE INDEX _published_age ON pgherald._published (published_at);
