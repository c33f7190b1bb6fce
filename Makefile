# Only Go and make are needed for build, demo and test.
PREFIX ?= /usr/local
GO ?= go
export CGO_ENABLED = 0

.PHONY: help build install demo test test-all test-matrix fuzz lint bench clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-12s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

build: ## Build bin/twill and bin/twill-cni
	$(GO) build -o bin/ ./cmd/...

install: ## Install what `make build` built, and the systemd unit, under PREFIX
	@test -x bin/twill -a -x bin/twill-cni || $(MAKE) build
	install -D -t '$(DESTDIR)$(PREFIX)/bin' bin/twill bin/twill-cni
	install -d '$(DESTDIR)$(PREFIX)/lib/systemd/system'
	sed 's|/usr/local/|$(PREFIX)/|' manifests/twill.service >'$(DESTDIR)$(PREFIX)/lib/systemd/system/twill.service'

demo: build ## Run three nodes in namespaces; ARGS='--backend udp --keep' passes flags
	@bin/twill demo $(ARGS)

test: build ## Run every tier that this machine can, and name the others
	@tests/run

test-all: build ## Install what the other tiers need (Debian, as root), and run all but the peers'
	tests/install-tools
	@tests/run all

test-matrix: build ## The same, with every combination in the virtual machine
	tests/install-tools
	@TWILL_TEST_MATRIX=full tests/run all

fuzz: build ## Fuzz each parser for FUZZTIME (10s)
	@tests/run fuzz

lint: ## Run golangci-lint and go vet
	golangci-lint run ./...
	$(GO) vet ./...

bench: build ## Measure backends and services; set FLANNELD and FLANNEL_CNI to compare with flannel
	@tests/run bench

clean: ## Remove what was built
	rm -rf bin
