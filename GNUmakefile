MODULE  := github.com/nomad-driver-leaf/nomad-driver-leaf
PLUGIN  := bin/nomad-driver-leaf
VERSION ?=
LDFLAGS := -s -w $(if $(VERSION),-X $(MODULE)/internal/util/version.version=$(VERSION))

NOMAD_VERSION   := 1.11.3
NOMAD_MATRIX    := 1.3.14 1.6.3 1.7.7 1.9.7 $(NOMAD_VERSION)
CONSUL_VERSION  := 1.7.3
VAULT_VERSION   := 1.21.4
TRAEFIK_VERSION := 3.7.1
LINT_VERSION    := 2.12.2
HC_INSTALL      := github.com/hashicorp/hc-install/cmd/hc-install@v0.9.2

tool = .tools/$(1)-$(2)/bin/$(1)
find-program = $(shell command -v '$(1)')
# Program $(1) is the one that the user chose in $(3), else the one on PATH,
# else version $(2) in .tools.
choose = $(or $(call find-program,$(or $(3),$(1))),$(3),$(call tool,$(1),$(2)))

NOMAD   := $(call choose,nomad,$(NOMAD_VERSION),$(NOMAD_BIN))
CONSUL  := $(call choose,consul,$(CONSUL_VERSION),$(CONSUL_BIN))
VAULT   := $(call choose,vault,$(VAULT_VERSION),$(VAULT_BIN))
TRAEFIK := $(call choose,traefik,$(TRAEFIK_VERSION),$(TRAEFIK_BIN))
LINTER  := $(call tool,golangci-lint,$(LINT_VERSION))
AGENTS  := NOMAD_BIN='$(abspath $(NOMAD))' CONSUL_BIN='$(abspath $(CONSUL))'
E2E     := $(AGENTS) VAULT_BIN='$(abspath $(VAULT))' LEAF_PLUGIN_BIN='$(abspath $(PLUGIN))' LEAF_E2E_TOOLS='$(abspath .tools)'

# One package at a time, and no cached result: the agents are outside Go's view.
E2E_TEST := go test -p 1 -parallel 8 -count 1 $(TESTFLAGS)

TESTED = $(patsubst $(MODULE)/%,./%,$(shell go list -tags long -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}}{{end}}' ./...))
# The tests in bench and soak start no agent.
UNIT_PACKAGES = $(filter-out ./e2e/%,$(TESTED)) ./e2e/bench ./e2e/soak
E2E_PACKAGES  = $(filter-out $(UNIT_PACKAGES) ./e2e/docker ./e2e/examples ./e2e/install ./e2e/vm,$(TESTED))

.NOTPARALLEL:
.DEFAULT_GOAL := help

.PHONY: help
help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-14s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

.PHONY: build
build: ## Build bin/nomad-driver-leaf
	CGO_ENABLED=0 go build -trimpath -ldflags '$(LDFLAGS)' -o $(PLUGIN) ./cmd/nomad-driver-leaf

.PHONY: generate
generate: ## Renew the code generated from the .proto files
	go generate ./plugin/proto

.PHONY: demo
demo: build agents ## Show certificates and intentions at work, on a throw-away cluster
	@go build -o bin/demo ./e2e/demo
	@exec env $(E2E) bin/demo

.PHONY: dev
dev: build agents ## Run the demo's cluster and example until Ctrl-C
	@go build -o bin/demo ./e2e/demo
	@exec env $(E2E) bin/demo -keep

.PHONY: lint
lint: $(LINTER) ## Run gofmt, go vet and golangci-lint
	$(LINTER) run ./...

.PHONY: test
test: lint test-unit test-e2e ## Run the linter, the unit tests and the end-to-end suite

.PHONY: test-unit
test-unit: agents ## Run the unit tests, with the race detector
	$(AGENTS) go test -race $(TESTFLAGS) $(UNIT_PACKAGES)

.PHONY: test-e2e
test-e2e: build agents $(VAULT) $(call tool,nomad,1.6.3) ## Run the end-to-end suite on real agents
	$(E2E) $(E2E_TEST) $(E2E_PACKAGES)

.PHONY: test-long
test-long: build agents $(VAULT) $(call tool,nomad,1.5.0) ## Run the large and slow end-to-end tests
	$(E2E) $(E2E_TEST) -tags long -run '^TestLong' -timeout 90m $(E2E_PACKAGES) ./driver

.PHONY: test-matrix
test-matrix: $(NOMAD_MATRIX:%=test-nomad-%) ## Run the core of the suite on each supported Nomad

test-nomad-%: build $(CONSUL) $(VAULT) FORCE
	@$(MAKE) --no-print-directory -s $(call tool,nomad,$*)
	$(E2E) NOMAD_BIN='$(abspath $(call tool,nomad,$*))' $(E2E_TEST) -run '^TestCore' $(E2E_PACKAGES)

.PHONY: test-examples
test-examples: build agents $(TRAEFIK) ## Run the recipes in example/ with the real programs
	$(E2E) TRAEFIK_BIN='$(abspath $(TRAEFIK))' $(E2E_TEST) ./e2e/examples

# go test in a virtual machine, with the flags $(1) of e2e/vm/guest.
in-guest = LEAF_E2E_TIME_SCALE=5 $(E2E_TEST) -timeout 30m -exec '$(abspath bin/guest) $(1)'

DOCKER_PACKAGES := docker.io,containerd,runc,tini
has-docker = $(shell docker info >/dev/null 2>&1 && echo yes)

.PHONY: test-docker
test-docker: build agents bin/guest ## Supply a Docker task, on this host's engine or in a virtual machine
	$(E2E) $(if $(has-docker),$(E2E_TEST),$(call in-guest,-memory 2048 -packages $(DOCKER_PACKAGES))) ./e2e/docker

.PHONY: test-guest
test-guest: bin/guest ## Run the shim's tests that change the machine, in a guest with each cgroup version
	$(call in-guest) -run '^TestGuest' ./internal/shim
	$(call in-guest,-cgroup-v1) -run '^TestGuest' ./internal/shim

has-cgroup2 = $(filter cgroup2fs,$(shell stat -f -c %T /sys/fs/cgroup))

# The unit tests make cgroups of their own only in a guest.
.PHONY: test-cgroup2
test-cgroup2: build agents bin/guest ## Run the limit, kill and recovery tests on pure cgroup v2
	$(call in-guest) ./internal/shim
	$(call in-guest) -run Lifecycle ./driver
	$(call in-guest,-cgroup-v1) -run '^TestGuest|Stop|Killed|Abandoned' ./internal/shim
	$(E2E) $(if $(has-cgroup2),$(E2E_TEST),$(call in-guest,-memory 3072)) -parallel 4 \
		-run 'Limit|Recovery|StopEnds|Statistics|Confinement' ./e2e/lifecycle

# Less those that need an agent.
ARM64_DIRS = $(abspath $(filter-out ./docs ./e2e/%,$(TESTED)))

.PHONY: test-arm64
test-arm64: bin/guest ## Run the unit and shim tests in an arm64 guest
	rm -rf bin/arm64
	GOARCH=arm64 CGO_ENABLED=0 go test -c -o bin/arm64/ $(ARM64_DIRS)
	bin/guest -arch arm64 -memory 2048 sh e2e/vm/run-tests.sh '$(abspath bin/arm64)' $(ARM64_DIRS)

bin/guest: FORCE
	go build -o $@ ./e2e/vm/guest

.PHONY: bench
bench: build agents ## Measure the driver beside raw_exec, templates and other proxies; ARGS=-help lists the flags
	go build -o bin/bench-run ./e2e/bench
	exec env $(E2E) bin/bench-run $(ARGS)

.PHONY: soak
soak: build agents $(VAULT) ## Break a cluster at random and count broken promises; ARGS='-duration 2m'
	go build -o bin/soak ./e2e/soak
	exec env $(E2E) bin/soak $(ARGS)

.PHONY: agents
agents: $(NOMAD) $(CONSUL)

.PHONY: FORCE
FORCE:

# Installs program $(1), version $*, from conda-forge where there is micromamba,
# and with the command $(2) otherwise.
define install-tool
	@echo "Installing $(1) $* into $(@D)"
	@rm -rf .tools/$(1)-$*
	@if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --override-channels --channel conda-forge \
			--root-prefix '$(abspath .tools/mamba)' --prefix '$(abspath .tools/$(1)-$*)' '$(1)=$*'; \
	else \
		mkdir -p $(@D) && $(2); \
	fi
endef

$(call tool,nomad,%):
	$(call install-tool,nomad,go run $(HC_INSTALL) install -version $* -path '$(abspath $(@D))' nomad)

$(call tool,consul,%):
	$(call install-tool,consul,go run $(HC_INSTALL) install -version $* -path '$(abspath $(@D))' consul)

$(call tool,vault,%):
	$(call install-tool,vault,go run $(HC_INSTALL) install -version $* -path '$(abspath $(@D))' vault)

$(call tool,golangci-lint,%):
	$(call install-tool,golangci-lint,GOBIN='$(abspath $(@D))' go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$*)

$(call tool,traefik,%):
	$(call install-tool,traefik,echo 'Put traefik on PATH or set TRAEFIK_BIN.' >&2 && false)

include packaging/packaging.mk
