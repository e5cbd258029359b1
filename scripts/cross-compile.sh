#!/bin/sh
# Builds the library, the command and the examples for other systems, and tries a 32-bit build.
set -eu
export CGO_ENABLED=0

packages=$(go list -f '{{if .GoFiles}}{{.ImportPath}}{{end}}' ./... | grep -v "^$(go list -m)/test/")
# Each target compiles the standard library anew, which is quicker without optimisation.
quickly='-gcflags=all=-N -l -dwarf=false'
failed=''
for target in $(go tool dist list | grep '^linux/') darwin/arm64 windows/amd64; do
	echo "== $target"
	# shellcheck disable=SC2086
	GOOS=${target%/*} GOARCH=${target#*/} go build -buildvcs=false "$quickly" $packages || failed="$failed $target"
done
if [ "$(go env GOHOSTOS)/$(go env GOHOSTARCH)" = linux/amd64 ]; then
	GOARCH=386 go test -count=1 "$quickly" ./test/platform || failed="$failed test/platform"
fi
if [ -n "$failed" ]; then
	echo "The build FAILED for$failed"
	exit 1
fi
