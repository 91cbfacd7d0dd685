# Each target installs the programs that it lacks; see .ci/install.

FUZZTIME ?= 30s
SOAKTIME ?= 10m

# Runs a command with PGHERALD_PG_BIN naming a Postgres installation.
WITH_POSTGRES = PGHERALD_PG_BIN=$$(.ci/install postgres) && export PGHERALD_PG_BIN &&

# Runs a command in each module that has tests, and fails if it failed in any.
IN_EACH_MODULE = failed=0 && for module in . compat_tests packaging; do (cd $$module && $(1)) || failed=1; done && exit $$failed

.PHONY: build run test test-race lint test-drivers test-recipes soak fuzz bench dist

build:
	CGO_ENABLED=0 go build -o bin/pgherald ./cmd/pgherald

run: build
	@$(WITH_POSTGRES) exec bin/pgherald dev

# Tests that start the binary depend on code that Go's test cache cannot see, hence -count=1.
test:
	$(WITH_POSTGRES) $(call IN_EACH_MODULE,go test -count=1 -p 4 ./...)

test-race:
	@.ci/install cc
	$(WITH_POSTGRES) $(call IN_EACH_MODULE,CGO_ENABLED=1 go test -race -count=1 -timeout 20m ./...)

lint:
	.ci/lint

test-drivers:
	$(WITH_POSTGRES) .ci/test-drivers

test-recipes:
	$(WITH_POSTGRES) tools=$$(.ci/install recipes) && old=$$(.ci/install old-psycopg) && \
		PGHERALD_OLD_PSYCOPG=$$old PATH=$$tools:$$PATH go test -C compat_tests -count=1 -tags recipes ./recipes

soak:
	$(WITH_POSTGRES) PGHERALD_SOAK=$(SOAKTIME) go test -C compat_tests -count=1 -timeout 0 -v ./soak

fuzz:
	$(WITH_POSTGRES) .ci/fuzz $(FUZZTIME)

bench:
	@.ci/install pgbouncer
	$(WITH_POSTGRES) go run -C bench .

dist:
	packaging/build $(VERSION)
