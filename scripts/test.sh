#!/bin/sh
# Runs `go test` with the given flags: every package with the first kernel in $KERNELS, and the
# packages that use a guest again with each further one. A device test that would skip fails.
set -eu

packages=${PACKAGES:-./...}
failed=''
for kernel in $KERNELS; do
	[ -n "$packages" ] || break
	echo "== kernel $kernel: go test $*"
	# shellcheck disable=SC2086
	PURERDMA_STRICT=1 bin/rxe-guest share -kernel "$kernel" go test -count=1 "$@" $packages || failed="$failed $kernel"
	# shellcheck disable=SC2086
	packages=$(go list -test -f '{{.ImportPath}} {{join .Deps " "}} ' $packages | sed -n 's|^\([^ ]*\)\.test .*/purerdma/test/rxe .*|\1|p')
done
if [ -n "$failed" ]; then
	echo "FAIL with kernel$failed"
	exit 1
fi
