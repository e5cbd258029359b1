#!/bin/sh
# Runs `go test` with the given flags in several passes, side by side. A test that would skip for
# lack of something fails. $PASSES chooses among these, and $PACKAGES narrows them:
#
#   native      the packages that need no device, and those that run on the ConnectX model
#   race        the suites that move data, on the model under the race detector
#   guest       the packages that run on soft-RoCE, in one guest for each of $KERNELS
#   guest-race  the same under the race detector
set -eu

module=$(go list -m)
raced="^$module/\(uverbs\|rc\|ud\|scm\|ucm\|test/lifetime\)$"
export PURERDMA_STRICT=1 CGO_ENABLED=0
results=$(mktemp -d)
trap 'rm -rf "$results"' EXIT
trap 'exit 130' INT TERM

# Each line holds a package and the files of its tests.
# shellcheck disable=SC2086
go list -f '{{.ImportPath}}{{range .TestGoFiles}} {{$.Dir}}/{{.}}{{end}}{{range .XTestGoFiles}} {{$.Dir}}/{{.}}{{end}}' \
	${PACKAGES:-./...} >"$results/packages"
native='' guest='' race='' displaced=''
model_allowed=yes
bin/connectx run true 2>/dev/null || model_allowed=''
# shellcheck disable=SC2086
calls() { grep -q "\b\($1\)(" $files; }
while read -r package files; do
	[ -n "$files" ] || continue
	if calls 'device\.Main\|model\.Supported'; then
		# Where the host forbids the model, these go to a guest by themselves.
		native="$native $package" guest="$guest $package"
		! echo "$package" | grep -q "$raced" || race="$race $package"
	elif calls 'rxe\.Main'; then
		guest="$guest $package"
	elif [ -z "$model_allowed" ] && calls 'model\.Main\|model\.Enter\|model\.Command'; then
		displaced="$displaced $package"
	else
		native="$native $package"
	fi
done <"$results/packages"

# pass NAME PACKAGES [VARIABLE=VALUE] COMMAND... runs the command on the packages, and labels its output.
pass() {
	name=$1 packages=$2
	shift 2
	[ -n "$packages" ] || return 0
	start=$(date +%s)
	{
		# The shell starts its jobs with SIGINT ignored.
		# shellcheck disable=SC2086
		if env --default-signal=INT "$@" $packages 2>&1; then result=passed; else result=FAILED; fi
		echo "$name $result in $(($(date +%s) - start)) s" >>"$results/summary"
	} </dev/null | sed -u "s|$module/||; s|^|[$name] |"
}

wanted() { case " $PASSES " in *" $1 "*) ;; *) return 1 ;; esac; }

for name in $PASSES; do
	case $name in
	native | race | guest | guest-race) ;;
	*) echo "PASSES holds \"$name\", which is none of native, race, guest and guest-race" >&2 && exit 2 ;;
	esac
done

# Compiling first keeps the passes from compiling the same packages side by side.
# shellcheck disable=SC2086
go list -test -export $native $guest >/dev/null

export PURERDMA_DEVICE=rxe PURERDMA_KERNELS="$KERNELS"
for kernel in $KERNELS; do
	export PURERDMA_KERNEL="$kernel"
	{
		! wanted guest || pass "$kernel" "$guest" bin/rxe-guest share -kernel "$kernel" go test -count=1 -p 1 "$@"
		! wanted guest-race || pass "$kernel race" "$guest" CGO_ENABLED=1 bin/rxe-guest share -kernel "$kernel" go test -count=1 -p 1 -race "$@"
	} &
done
export PURERDMA_DEVICE=model PURERDMA_KERNELS='' PURERDMA_KERNEL="${KERNELS%% *}"
! wanted native || pass native "$native" go test -count=1 "$@"
! wanted native || pass 'model in a guest' "$displaced" go test -count=1 -p 1 -exec "$PWD/bin/rxe-guest run" "$@"
! wanted race || pass race "$race" CGO_ENABLED=1 go test -count=1 -race "$@"
wait

[ -s "$results/summary" ] || { echo "No pass had a package to test." >&2 && exit 1; }
cat "$results/summary"
! grep -q FAILED "$results/summary"
