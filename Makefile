# Each target installs the programs that it lacks; see .ci/install.

FUZZTIME ?= 30s
SOAKTIME ?= 10m

# Runs a command with PGHERALD_PG_BIN naming a Postgres installation.
WITH_POSTGRES = PGHERALD_PG_BIN=$$(.ci/install postgres) && export PGHERALD_PG_BIN &&

.PHONY: build run test test-race lint test-drivers test-recipes soak fuzz bench dist

build:
	CGO_ENABLED=0 go build -o bin/pgherald ./cmd/pgherald

run: build
	@$(WITH_POSTGRES) exec bin/pgherald dev

# Tests that start the binary depend on code that Go's test cache cannot see, hence -count=1.
test:
	$(WITH_POSTGRES) go test -count=1 -p 4 ./...

test-race:
	@.ci/install cc
	$(WITH_POSTGRES) CGO_ENABLED=1 go test -race -count=1 -timeout 20m ./...

lint:
	.ci/lint

test-drivers:
	$(WITH_POSTGRES) .ci/test-drivers

test-recipes:
	$(WITH_POSTGRES) tools=$$(.ci/install recipes) && PATH=$$tools:$$PATH go test -count=1 -tags recipes ./compat_tests/recipes

soak:
	$(WITH_POSTGRES) PGHERALD_SOAK=$(SOAKTIME) go test -count=1 -timeout 0 -v ./compat_tests/soak

fuzz:
	$(WITH_POSTGRES) .ci/fuzz $(FUZZTIME)

bench:
	@.ci/install pgbouncer
	$(WITH_POSTGRES) go run -C bench .

dist:
	packaging/build $(VERSION)
