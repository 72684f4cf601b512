# Building and installing a release. GNUmakefile includes this file at its end.

PREFIX     ?= /usr/local
PLUGIN_DIR ?= /opt/nomad/data/plugins
DIST       ?= dist

.PHONY: dist install uninstall

dist: ## Build the zips, debs, rpms and SHA256SUMS in dist/
	packaging/dist.sh '$(DIST)' '$(VERSION)'

# Builds only if the sources are newer, so that `make build && sudo make install`
# works where root has no Go.
$(PLUGIN): go.mod $(shell find cmd driver internal plugin -name '*.go' ! -name '*_test.go')
	$(MAKE) build

# Not install -d, which would change the mode of Nomad's existing directories.
install: $(if $(VERSION),build,$(PLUGIN)) ## Install under PREFIX, and link into PLUGIN_DIR
	umask 022 && mkdir -p '$(DESTDIR)$(PREFIX)/bin' '$(DESTDIR)$(PREFIX)/share/nomad-driver-leaf' '$(DESTDIR)$(PLUGIN_DIR)'
	install -m 0755 $(PLUGIN) '$(DESTDIR)$(PREFIX)/bin/nomad-driver-leaf'
	install -m 0644 packaging/leaf.hcl '$(DESTDIR)$(PREFIX)/share/nomad-driver-leaf/leaf.hcl'
	ln -sfn '$(abspath $(PREFIX))/bin/nomad-driver-leaf' '$(DESTDIR)$(PLUGIN_DIR)/nomad-driver-leaf'
	@echo "Next: copy $(PREFIX)/share/nomad-driver-leaf/leaf.hcl into Nomad's configuration directory and restart the client."

uninstall: ## Remove what install put in place
	rm -f '$(DESTDIR)$(PLUGIN_DIR)/nomad-driver-leaf' '$(DESTDIR)$(PREFIX)/bin/nomad-driver-leaf'
	rm -rf '$(DESTDIR)$(PREFIX)/share/nomad-driver-leaf'

# Debian's promtool comes with a server that would be started, so it is only unpacked.
PROMTOOL ?= $(or $(call find-program,promtool),.tools/prometheus/usr/bin/promtool)

.tools/prometheus/usr/bin/promtool:
	mkdir -p .tools/prometheus
	cd .tools/prometheus && apt-get download prometheus && dpkg-deb --extract prometheus_*.deb . && rm prometheus_*.deb

.PHONY: test-install
test-install: dist agents $(PROMTOOL) ## Install in every way under scratch roots, and check the alert rules
	$(AGENTS) LEAF_DIST='$(abspath $(DIST))' PROMTOOL='$(abspath $(PROMTOOL))' $(E2E_TEST) ./e2e/install
