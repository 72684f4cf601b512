#!/bin/sh
# Runs the test binaries that `go test -c -o BINARIES/` wrote, each in its
# package's directory, so that one boot of a guest serves them all.
# Usage: run-tests.sh BINARIES PACKAGE-DIRECTORY...
binaries=$1
shift
status=0
for dir in "$@"; do
	binary=$binaries/$(basename "$dir").test
	[ -e "$binary" ] || continue # a package without tests
	began=$(date +%s)
	result=ok
	output=$(cd "$dir" && "$binary" -test.timeout 15m 2>&1) || { result=FAIL status=1; echo "$output"; }
	echo "$result $dir $(($(date +%s) - began))s"
done
exit $status
