#!/bin/sh
# Holds the exported API against its record in api/. Usage: api.sh APIDIFF check|record
# Both fail on an incompatible change. After an addition, check fails until record has run.
set -eu

apidiff=$(realpath "$1")
record=$PWD/api/purerdma.export
module=$(go list -m)
# The record must name no directory of the machine that made it.
export GOFLAGS='-trimpath -buildvcs=false' CGO_ENABLED=0 GOARCH=amd64

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# apidiff exits with 0 whatever it finds, and names each internal package that it leaves out.
# The packages under test/fixture serve only this module's tests.
changes() {
	"$apidiff" -m "$@" "$record" "$module" >"$scratch/changes" 2>"$scratch/errors" || { cat "$scratch/errors" >&2; return 1; }
	sed -n '/test\/fixture/d; /^- /p' "$scratch/changes"
}

broken=$(changes -incompatible)
if [ -n "$broken" ]; then
	printf 'These changes would break programs that use a release:\n%s\n' "$broken"
	exit 1
fi

if [ "$2" = record ]; then
	"$apidiff" -m -w "$record" "$module"
	exit
fi

added=$(changes)
if [ -n "$added" ]; then
	printf '%s\nRun "make api" to record these additions.\n' "$added"
	exit 1
fi

# The check must be able to fail: try it on a copy that lacks a constant.
mkdir "$scratch/copy"
find . -name '*.go' -o -name '*.s' -o -name '*.sh' -o -name go.mod -o -name go.sum | tar -c -T - | tar -x -C "$scratch/copy"
cd "$scratch/copy"
sed -i 's/\bMaxRejectData\b/maxRejectData/g' cma/*.go
if ! changes -incompatible | grep -q 'MaxRejectData: removed'; then
	echo "apidiff did not notice a constant that was removed on purpose"
	exit 1
fi
