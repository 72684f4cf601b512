#!/bin/sh
set -e
link=$DPKG_ROOT/opt/nomad/data/plugins/nomad-driver-leaf
if [ "$1" = remove ] && [ "$(readlink "$link")" = /usr/bin/nomad-driver-leaf ]; then
	rm "$link"
fi
