-- An epoch is a stretch of the channels' history that one start of Postgres wrote. sql/cursors.sql has the rules.
CREATE TABLE pgherald._epochs (
    epoch     bigint PRIMARY KEY, -- grows, and is near the microsecond at which it began, so that no other history has it
    place     text NOT NULL,      -- the start of Postgres and the database that it belongs to
    writer    xid,                -- the transaction that wrote this row; a restored row has another xmin
    sequencer int,                -- the process id of the latest leading scheduler
    mixed     boolean NOT NULL DEFAULT false -- as in _channels, for all the channels that have no row there
);
INSERT INTO pgherald._epochs VALUES ((extract(epoch FROM clock_timestamp()) * 1e6)::bigint, '');

ALTER TABLE pgherald._channels
    ADD COLUMN pruned_epoch bigint NOT NULL DEFAULT 0,  -- of the message at pruned_pos
    ADD COLUMN mixed boolean NOT NULL DEFAULT false;    -- pgherald.notify has sent it something that looks published
ALTER TABLE pgherald._published ADD COLUMN epoch bigint NOT NULL DEFAULT 0;
