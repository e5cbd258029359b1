#!/bin/sh
# Runs RC and then UD ping-pong between two processes of the given scm-pingpong, on this machine.
# A second argument names the device in the headings.
set -eu
program=$1
device=${2:+$2, }

log=$(mktemp)
server=''
trap '[ -z "$server" ] || kill "$server" 2>/dev/null; rm -f "$log"' EXIT
trap 'exit 130' INT TERM

fail() {
	echo "The server said:" >&2
	cat "$log" >&2
	exit 1
}

# ping_pong TITLE [CLIENT-FLAG...]
ping_pong() {
	printf '\n== %s, on %sLinux %s ==\n' "$1" "$device" "$(uname -rm)"
	shift
	: >"$log"
	"$program" >>"$log" 2>&1 &
	server=$!
	until grep -q 'listening on' "$log"; do
		kill -0 "$server" 2>/dev/null || fail
		sleep 0.1
	done
	"$program" "$@" localhost || fail
	wait "$server" || fail
	server=''
}

ping_pong 'RC (reliable connection)'
ping_pong 'UD (unreliable datagram)' --ud
