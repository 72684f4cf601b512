#!/bin/sh
# Runs the test binaries that `go test -c -o BINARIES/` wrote, each in its
# package's directory, so that one boot of an arm64 guest serves them all.
# Usage: run-tests.sh BINARIES PACKAGE-DIRECTORY...

# These run go, nomad, openssl or python3, and that guest has only BusyBox.
skip=TestImportsFollowTheRules\|TestArchitecturePageNamesEveryPackage\|TestValidateScripts
skip=$skip\|TestBundleTrustsARootThatIsNotSelfSigned\|TestSocketServesOnlyItsTask
binaries=$1
shift
status=0
for dir in "$@"; do
	binary=$binaries/$(basename "$dir").test
	[ -e "$binary" ] || continue # a package without tests
	began=$(date +%s)
	result=ok
	output=$(cd "$dir" && "$binary" -test.timeout 15m -test.skip "$skip" 2>&1) || { result=FAIL status=1; echo "$output"; }
	echo "$result $dir $(($(date +%s) - began))s"
done
exit $status
