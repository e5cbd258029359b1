#!/bin/sh
# Installs those of the named Debian packages that are missing, and says so first.
set -eu

if ! command -v dpkg-query >/dev/null; then
	echo "This is not Debian, so nothing is installed. You need what these packages hold: $*" >&2
	exit 0
fi

missing=''
for package; do
	dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

as_root() {
	if [ "$(id -u)" = 0 ]; then
		"$@"
	elif command -v sudo >/dev/null; then
		sudo "$@"
	else
		echo "There is no sudo here. As root, run: apt-get install$missing" >&2
		exit 1
	fi
}

echo "Installing with apt-get:$missing" >&2
# One broken source fails the update, though the packages may come from another.
as_root apt-get update -qq >&2 || true
# shellcheck disable=SC2086
as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq -o DPkg::Lock::Timeout=300 --no-install-recommends $missing >/dev/null
