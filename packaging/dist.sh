#!/bin/sh
# Usage, from the repository's root: packaging/dist.sh DIRECTORY [VERSION]
# Builds the release's archives and packages. The same commit gives the same bytes.
set -eu
umask 022

name=nomad-driver-leaf
nfpm=github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.48.0
asked=${2:-}
asked=${asked#v}
export CGO_ENABLED=0 TZ=UTC LC_ALL=C
export SOURCE_DATE_EPOCH="${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}"

mkdir -p "$1"
out=$(cd "$1" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

build() {
	go build -trimpath -ldflags "-s -w -X $(go list -m)/internal/util/version.version=$asked" -o "$1" ./cmd/$name
}

# The linked modules' licences ask to travel with the binary.
licences() {
	cat LICENSE
	printf '\n\n==== Go ====\n\n'
	cat "$(go env GOROOT)/LICENSE" 2>/dev/null || echo 'BSD-3-Clause; see https://go.dev/LICENSE'
	go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}}@{{.Version}} {{.Dir}}{{end}}{{end}}' ./cmd/$name | sort -u |
		while read -r module dir; do
			printf '\n\n==== %s ====\n\n' "$module"
			find "$dir" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) -print0 | sort -z | xargs -0 cat
		done
}

# Files are named for the version that the binary reports, so the two cannot differ.
build "$work/native"
version=$("$work/native" version | cut -d' ' -f2)
if [ -n "$asked" ] && [ "$asked" != "$version" ]; then
	echo "VERSION=$asked is not a version that Nomad accepts; write it as 1.2.3 or 1.2.3-rc.1" >&2
	exit 2
fi

mkdir "$work/out"
for arch in amd64 arm64; do
	stage=$work/$arch
	base=$work/out/${name}_${version}_linux_$arch
	mkdir "$stage"
	(export GOOS=linux GOARCH=$arch && build "$stage/$name" && licences >"$stage/LICENSE.txt")
	install -m 0644 packaging/leaf.hcl "$stage"
	touch -d "@$SOURCE_DATE_EPOCH" "$stage"/*
	zip -qjX "$base.zip" "$stage"/*
	for format in deb rpm; do
		ARCH=$arch VERSION=$version STAGE=$stage go run $nfpm package --config packaging/nfpm.yaml --target "$base.$format" >/dev/null
	done
done
(cd "$work/out" && sha256sum "$name"_* >SHA256SUMS)

rm -f "$out/$name"_*_linux_*.zip "$out/$name"_*_linux_*.deb "$out/$name"_*_linux_*.rpm
mv "$work/out"/* "$out"
cat "$out/SHA256SUMS"
