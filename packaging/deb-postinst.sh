#!/bin/sh
# The link is not among the package's files, or dpkg would own the directories
# above it. It would then delete /opt/nomad/data at removal, where that is a link.
set -e
if [ "$1" = configure ]; then
	umask 022
	mkdir -p "$DPKG_ROOT/opt/nomad/data/plugins"
	ln -sfn /usr/bin/nomad-driver-leaf "$DPKG_ROOT/opt/nomad/data/plugins/nomad-driver-leaf"
fi
