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
native='' guest='' race=''
while read -r package files; do
	[ -n "$files" ] || continue
	# shellcheck disable=SC2086
	case $(grep -ho '\b\(device\|rxe\)\.Main(m' $files | sort | head -1) in
	device*)
		native="$native $package" guest="$guest $package"
		race="$race$(echo "$package" | sed -n "\\#$raced#s/^/ /p")"
		;;
	rxe*) guest="$guest $package" ;;
	*) native="$native $package" ;;
	esac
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

further=0
for kernel in $KERNELS; do
	(
		export PURERDMA_DEVICE=rxe PURERDMA_FURTHER_KERNEL=$further
		! wanted guest || pass "$kernel" "$guest" bin/rxe-guest share -kernel "$kernel" go test -count=1 -p 1 "$@"
		! wanted guest-race || pass "$kernel race" "$guest" CGO_ENABLED=1 bin/rxe-guest share -kernel "$kernel" go test -count=1 -p 1 -race "$@"
	) &
	further=1
done
export PURERDMA_DEVICE=model PURERDMA_KERNEL="${KERNELS%% *}"
! wanted native || pass native "$native" go test -count=1 "$@"
! wanted race || pass race "$race" CGO_ENABLED=1 go test -count=1 -race "$@"
wait

[ -s "$results/summary" ] || { echo "No pass had a package to test." >&2 && exit 1; }
cat "$results/summary"
! grep -q FAILED "$results/summary"
