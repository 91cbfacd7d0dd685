-- _place makes a job pending. It only inserts, so it neither waits for a worker nor delays one.
CREATE OR REPLACE FUNCTION pgherald._place(id bigint, queue text, key text, priority int, run_at timestamptz, attempt int,
    attempts_left int,
    tenant text, unique_key text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    t timestamptz := clock_timestamp();
BEGIN
    IF key IS NULL THEN
        INSERT INTO pgherald._heads
        VALUES (id, greatest(run_at, t), CASE WHEN run_at > t THEN 'delayed' ELSE 'ready' END::pgherald._state,
                priority, attempt, attempts_left, queue, NULL, 0, false, NULL, NULL, tenant, unique_key);
        IF tenant IS NOT NULL AND run_at <= t THEN
            PERFORM pgherald._hint_tenant_once(queue, tenant, priority, t);
        END IF;
    ELSE
        INSERT INTO pgherald._backlog VALUES (id, run_at, priority, attempt, attempts_left, queue, key, tenant, unique_key);
        INSERT INTO pgherald._hints VALUES (t, priority, queue, key, id, tenant);
    END IF;
    RETURN pgherald._announce(queue, run_at, t);
END $$;

-- _dedupe_id returns the id of the job that holds the dedupe key, which is new_id if none did.
CREATE OR REPLACE FUNCTION pgherald._dedupe_id(q text, wanted text, new_id bigint) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    t       timestamptz := clock_timestamp();
    expires timestamptz := t + pgherald._setting('dedupe_window', q);
    holder  pgherald._dedupe;
BEGIN
    LOOP
        INSERT INTO pgherald._dedupe VALUES (new_id, expires, q, wanted) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            RETURN new_id;
        END IF;
        SELECT * INTO holder FROM pgherald._dedupe WHERE queue = q AND dedupe_key = wanted;
        IF holder.expires_at > t THEN
            RETURN holder.id;
        END IF;
        DELETE FROM pgherald._dedupe WHERE queue = q AND dedupe_key = wanted AND id = holder.id;
    END LOOP;
END $$;

-- _enqueue_with_options is the rest of enqueue for a job that has any of these. It returns the id that holds the work.
CREATE OR REPLACE FUNCTION pgherald._enqueue_with_options(job pgherald._jobs, dedupe_key text, unique_key text, on_duplicate text,
    after bigint[],
    if_failed text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    holder bigint;
    unused boolean := pgherald._check_if_failed(if_failed);
BEGIN
    if_failed := nullif(if_failed, 'wait');
    IF on_duplicate <> 'keep' THEN
        IF on_duplicate NOT IN ('replace', 'debounce') THEN
            PERFORM pgherald._reject('on_duplicate', 'keep, replace or debounce', quote_literal(left(on_duplicate, 80)));
        ELSIF unique_key IS NULL THEN
            PERFORM pgherald._reject('unique_key', 'given when on_duplicate is ' || on_duplicate, NULL);
        END IF;
    END IF;
    IF after IS NOT NULL THEN
        PERFORM pgherald._check_after(after);
        after := nullif(ARRAY(SELECT unnest(after)), '{}'); -- in one dimension
    END IF;
    IF dedupe_key IS NOT NULL THEN
        unused := pgherald._check_text('dedupe_key', dedupe_key, 1024);
        holder := pgherald._dedupe_id(job.queue, dedupe_key, job.id);
        IF holder <> job.id THEN
            RETURN holder;
        END IF;
    END IF;
    IF unique_key IS NOT NULL THEN
        unused := pgherald._check_text('unique_key', unique_key, 1024);
        IF pgherald._take_unique_key(job.queue, unique_key) THEN
            holder := pgherald._merge(job, unique_key, on_duplicate, after, if_failed);
            IF holder IS NOT NULL THEN
                UPDATE pgherald._dedupe d SET id = holder WHERE d.queue = job.queue AND d.dedupe_key = _enqueue_with_options.dedupe_key;
                RETURN holder;
            END IF;
            PERFORM pgherald._note_twin(job.queue, unique_key);
        END IF;
    END IF;

    INSERT INTO pgherald._jobs VALUES (job.*);
    unused := pgherald._place(job.id, job.queue, job.key, job.priority, CASE WHEN after IS NULL THEN job.run_at ELSE 'infinity' END,
                              0, job.max_attempts, job.tenant, unique_key);
    IF coalesce(unique_key, if_failed) IS NOT NULL OR after IS NOT NULL THEN
        INSERT INTO pgherald._options VALUES (job.id, unique_key, after, if_failed);
    END IF;
    IF after IS NOT NULL THEN
        INSERT INTO pgherald._readers SELECT DISTINCT unnest(after), job.id;
        PERFORM pgherald._add_waits(job.id, job.queue, after, true, if_failed);
        IF current_setting('transaction_isolation') <> 'serializable' THEN
            PERFORM pgherald._withdraw(job, false, lost.id, lost.by_failure) FROM pgherald._lost_predecessor(after, if_failed) lost;
        END IF;
    END IF;
    RETURN job.id;
END $$;

CREATE OR REPLACE FUNCTION pgherald.enqueue(
    queue text, kind text, args jsonb DEFAULT '{}', key text DEFAULT NULL, priority int DEFAULT 0,
    run_at timestamptz DEFAULT now(), max_attempts int DEFAULT 10, dedupe_key text DEFAULT NULL,
    unique_key text DEFAULT NULL, on_duplicate text DEFAULT 'keep', after bigint[] DEFAULT NULL,
    tenant text DEFAULT NULL, meta jsonb DEFAULT NULL, if_failed text DEFAULT 'wait')
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    id     bigint;
    unused boolean; -- an assignment costs less than PERFORM
BEGIN
    priority := coalesce(priority, 0);
    run_at := coalesce(run_at, now());
    max_attempts := coalesce(max_attempts, 10);
    unused := pgherald._check_job(queue, kind, args, key, run_at, max_attempts);
    IF tenant IS NOT NULL OR meta IS NOT NULL THEN
        meta := nullif(meta, 'null');
        unused := pgherald._check_labels(tenant, meta);
    END IF;
    id := nextval('pgherald._job_ids');
    IF coalesce(dedupe_key, unique_key) IS NOT NULL OR after IS NOT NULL OR on_duplicate <> 'keep' OR if_failed <> 'wait' THEN
        RETURN pgherald._enqueue_with_options((id, run_at, now(), priority, max_attempts, queue, kind, key, coalesce(args, '{}'), tenant,
            meta),
                                              dedupe_key, unique_key, on_duplicate, after, if_failed);
    END IF;
    INSERT INTO pgherald._jobs VALUES (id, run_at, now(), priority, max_attempts, queue, kind, key, coalesce(args, '{}'), tenant, meta);
    unused := pgherald._place(id, queue, key, priority, run_at, 0, max_attempts, tenant, NULL);
    RETURN id;
END $$;

CREATE OR REPLACE FUNCTION pgherald._parse_jobs(jobs jsonb)
RETURNS TABLE (place bigint, queue text, kind text, args jsonb, key text, priority int, run_at timestamptz, max_attempts int,
               dedupe_key text, unique_key text, on_duplicate text, after jsonb, tenant text, meta jsonb, if_failed text)
LANGUAGE sql STABLE AS $$
    SELECT place, job->>'queue', job->>'kind', coalesce(job->'args', '{}'), job->>'key', coalesce((job->>'priority')::int, 0),
           coalesce((job->>'run_at')::timestamptz, now()), coalesce((job->>'max_attempts')::int, 10), job->>'dedupe_key',
           job->>'unique_key', job->>'on_duplicate', nullif(job->'after', 'null'), job->>'tenant', nullif(job->'meta', 'null'),
           job->>'if_failed'
    FROM jsonb_array_elements(jobs) WITH ORDINALITY AS element(job, place)
$$;

CREATE OR REPLACE FUNCTION pgherald._parse_after(after jsonb) RETURNS bigint[] LANGUAGE plpgsql STRICT AS $$
BEGIN
    RETURN ARRAY(SELECT jsonb_array_elements_text(after)::bigint);
EXCEPTION WHEN data_exception THEN
    PERFORM pgherald._reject('after', 'an array of ids', left(after::text, 80));
END $$;

-- _check_casts names the field that _parse_jobs would fail on. Its subtransaction writes nothing, so it is cheap.
CREATE OR REPLACE FUNCTION pgherald._check_casts(jobs jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    field text;
    value text;
    valid boolean;
BEGIN
    FOR field, value IN
        SELECT DISTINCT name, job->>name FROM jsonb_array_elements(jobs) job, unnest('{priority,run_at,max_attempts}'::text[]) name
    LOOP
        valid := CASE field WHEN 'run_at' THEN value::timestamptz IS NOT NULL ELSE value::int IS NOT NULL END;
    END LOOP;
EXCEPTION WHEN data_exception THEN
    PERFORM pgherald._reject(field, CASE field WHEN 'run_at' THEN 'a finite time' WHEN 'priority' THEN 'a 32-bit integer'
        ELSE 'an integer between 1 and 10000' END, quote_literal(left(value, 80)));
END $$;

-- enqueue_many takes an array of objects whose fields are enqueue's arguments, and returns their ids in order.
CREATE OR REPLACE FUNCTION pgherald.enqueue_many(jobs jsonb) RETURNS SETOF bigint LANGUAGE plpgsql AS $$
DECLARE
    fields  CONSTANT text[] := '{queue,kind,args,key,priority,run_at,max_attempts,dedupe_key,unique_key,on_duplicate,after,
                                 tenant,meta,if_failed}';
    t       timestamptz;
    odd     jsonb;
    ids     bigint[];
BEGIN
    IF jsonb_typeof(jobs) IS DISTINCT FROM 'array' THEN
        PERFORM pgherald._reject('jobs', 'a JSON array', jsonb_typeof(jobs));
    ELSIF jsonb_array_length(jobs) > 100000 THEN
        PERFORM pgherald._reject('jobs', 'at most 100000 in one call', jsonb_array_length(jobs)::text);
    END IF;
    SELECT job INTO odd FROM jsonb_array_elements(jobs) job
    WHERE CASE jsonb_typeof(job) WHEN 'object' THEN job - fields <> '{}' ELSE true END LIMIT 1;
    IF jsonb_typeof(odd) = 'object' THEN
        PERFORM pgherald._reject('a field of a job', 'one of ' || array_to_string(fields, ', '), quote_literal(left(min(name), 80)))
        FROM jsonb_object_keys(odd - fields) name;
    ELSIF FOUND THEN
        PERFORM pgherald._reject('each of jobs', 'a JSON object', jsonb_typeof(odd));
    END IF;
    IF jobs @? '$[*] ? (exists(@.priority) || exists(@.run_at) || exists(@.max_attempts))' THEN
        PERFORM pgherald._check_casts(jobs);
    END IF;

    IF jobs @? '$[*] ? (@.dedupe_key.type() != "null" || @.unique_key.type() != "null" || @.on_duplicate.type() != "null"
                        || @.after.type() != "null" || @.if_failed.type() != "null")' THEN
        RETURN QUERY SELECT pgherald.enqueue(queue, kind, args, key, priority, run_at, max_attempts,
                                             dedupe_key, unique_key, on_duplicate, pgherald._parse_after(after), tenant, meta, if_failed)
        FROM pgherald._parse_jobs(jobs) ORDER BY place;
        RETURN;
    END IF;

    PERFORM pg_current_xact_id(); -- before the clock is read: see marks.sql
    t := clock_timestamp();
    WITH job AS (
        INSERT INTO pgherald._jobs
        SELECT nextval('pgherald._job_ids'), run_at, now(), priority, max_attempts, queue, kind, key, args, tenant, meta
        FROM (SELECT place, queue, kind, args, key, priority, run_at, max_attempts, tenant, meta
              FROM pgherald._parse_jobs(jobs) ORDER BY place OFFSET 0) parsed
        WHERE pgherald._check_job(queue, kind, args, key, run_at, max_attempts) AND pgherald._check_labels(tenant, meta)
        RETURNING id, run_at, priority, max_attempts, queue, key, tenant
    ), heads AS (
        INSERT INTO pgherald._heads (id, due, state, priority, attempt, attempts_left, queue, tenant)
        SELECT id, greatest(run_at, t), CASE WHEN run_at > t THEN 'delayed' ELSE 'ready' END::pgherald._state,
               priority, 0, max_attempts, queue, tenant
        FROM job WHERE key IS NULL
    ), backlog AS (
        INSERT INTO pgherald._backlog SELECT id, run_at, priority, 0, max_attempts, queue, key, tenant FROM job WHERE key IS NOT NULL
    ), key_hints AS (
        INSERT INTO pgherald._hints SELECT t, min(priority), queue, key, min(id), min(tenant) FROM job WHERE key IS NOT NULL
        GROUP BY queue, key
    ), tenant_hints AS (
        INSERT INTO pgherald._hints (turn, queue, key, tenant, ready_priority, ready_since)
        SELECT t, queue, '', tenant, min(priority), t FROM job WHERE tenant IS NOT NULL AND key IS NULL AND run_at <= t
        GROUP BY queue, tenant
    )
    SELECT (SELECT array_agg(id ORDER BY id) FROM job) INTO ids
    FROM (SELECT count(pgherald._announce(queue, soonest, t))
          FROM (SELECT queue, min(run_at) AS soonest FROM job GROUP BY queue, run_at > t) due) announced(n)
    WHERE announced.n >= 0; -- uses the count, so that the calls are made
    RETURN QUERY SELECT unnest(ids);
END $$;

CREATE OR REPLACE FUNCTION pgherald.once(consumer text, message_id text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pgherald._check_text('consumer', consumer, 255), pgherald._check_text('message_id', message_id, 1024);
    INSERT INTO pgherald._inbox VALUES (clock_timestamp(), consumer, message_id) ON CONFLICT DO NOTHING;
    RETURN FOUND;
END $$;

CALL pgherald._publish('enqueue', 'enqueue_many', 'once');
