MODULE  := github.com/nomad-driver-leaf/nomad-driver-leaf
PLUGIN  := bin/nomad-driver-leaf
VERSION ?=
LDFLAGS := -s -w $(if $(VERSION),-X $(MODULE)/internal/version.version=$(VERSION))

.PHONY: build
build: ## Build bin/nomad-driver-leaf
	CGO_ENABLED=0 go build -trimpath -ldflags '$(LDFLAGS)' -o $(PLUGIN) ./cmd/nomad-driver-leaf
