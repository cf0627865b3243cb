# docs/testing-ferry.md explains these targets.

PKG     ?= ./...
RUN     ?=
SERVERS ?= all
ARGS    ?=

LINT_VERSION := 2.15.0
servers := go run ./internal/cmd/servers

.PHONY: help test bench chaos interop build vet lint tidy-check fetch servers servers-stop

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-13s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

test: ## test on real servers with the race detector [PKG=./kafka RUN=regexp SERVERS=kafka,nats ARGS=-v]
	@$(servers) test -servers '$(SERVERS)' -pkg '$(PKG)' -- -run '$(value RUN)' $(ARGS)

bench: ## measure beside the native clients and the peers; see docs/performance.md [ARGS='-brokers kafka']
	cd internal/bench && go run . $(ARGS)

chaos: ## check the guarantees under faults; see docs/guarantees.md [ARGS=-h]
	go run ./internal/cmd/chaos $(ARGS)

interop: ## exchange messages with other languages' software; see docs/contracts.md [RUN=regexp ARGS=-v]
	internal/interop/run -run '$(value RUN)' $(ARGS)

build: ## compile everything without cgo
	CGO_ENABLED=0 go build $(PKG)

vet: ## run go vet
	go vet $(PKG)

lint: ## run golangci-lint, installing it into the cache if need be
	@lint=$$(internal/cmd/golangci-lint.sh $(LINT_VERSION)) && "$$lint" run $(PKG)

tidy-check: ## fail if go mod tidy would change anything
	go mod tidy -diff

fetch: ## download the servers without starting them [SERVERS=...]
	@$(servers) fetch -servers '$(SERVERS)'

servers: ## leave the servers up and print their variables [SERVERS=... ARGS=-benchmark]
	@$(servers) up -servers '$(SERVERS)' $(ARGS)

servers-stop: ## end the servers that make servers started
	@$(servers) stop
