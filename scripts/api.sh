#!/bin/sh
# Holds the exported API against each release's and against today's record, which are in api/.
# Usage: api.sh APIDIFF check|record
# Both fail on an incompatible change. After an addition, check fails until record has run.
set -eu

apidiff=$(realpath "$1")
record=$PWD/api/purerdma.export
releases=$PWD/api/releases
module=$(go list -m)
# The record must name no directory of the machine that made it.
export GOFLAGS='-trimpath -buildvcs=false' CGO_ENABLED=0 GOARCH=amd64

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# apidiff exits with 0 whatever it finds, and names each internal package that it leaves out.
# The packages under test/fixture serve only this module's tests.
changes() {
	"$apidiff" -m "$@" "$module" >"$scratch/changes" 2>"$scratch/errors" || { cat "$scratch/errors" >&2; return 1; }
	sed -n '/test\/fixture/d; /^- /p' "$scratch/changes"
}

# Nothing writes a release's file. Its checksum shows that, also in a checkout without history.
(cd "$releases" && sha256sum --check --quiet --strict SHA256SUMS)
for old in "$releases"/*.export "$record"; do
	broken=$(changes -incompatible "$old")
	if [ -n "$broken" ]; then
		printf 'These changes would break programs that use the API in %s:\n%s\n' "${old#"$PWD"/}" "$broken"
		exit 1
	fi
done

if [ "$2" = record ]; then
	"$apidiff" -m -w "$record" "$module"
	exit
fi

added=$(changes "$record")
if [ -n "$added" ]; then
	printf '%s\nRun "make api" to record these additions.\n' "$added"
	exit 1
fi

# The check must be able to fail: try it on a copy that lacks a constant.
mkdir "$scratch/copy"
tar -c --exclude=./.git --exclude=./bin --exclude=./dist . | tar -x -C "$scratch/copy"
cd "$scratch/copy"
sed -i 's/\bMaxRejectData\b/maxRejectData/g' cma/*.go
for old in "$releases"/*.export; do
	if ! changes -incompatible "$old" | grep -q 'MaxRejectData: removed'; then
		echo "apidiff did not notice a constant of $old that was removed on purpose"
		exit 1
	fi
done
