#!/bin/sh
# Sets soft-RoCE up on this machine, or undoes that.
set -eu
PATH=$PATH:/usr/sbin:/sbin

usage() {
	cat <<END
usage: $0 [--name DEVICE] [INTERFACE]
       $0 [--name DEVICE] --undo

Adds the soft-RoCE device DEVICE (default rxe0) on INTERFACE, and waits until it can be used.
Without INTERFACE it makes a dummy one with the addresses $dummy_ipv4 and $dummy_ipv6,
which is enough for traffic within this machine. Running it again changes nothing.

--undo removes the device and the dummy interface, if this script made them, and unloads
rdma_rxe if this script loaded it and no other device needs it. Nothing survives a reboot.
END
}

die() {
	echo "setup-rxe: $*" >&2
	exit 1
}

wrong_usage() {
	echo "setup-rxe: $*" >&2
	usage >&2
	exit 2
}

# Each step that changes the machine leaves a file here, so that --undo takes back nothing else.
state=/run/purerdma
dummy_ipv4=198.18.71.1
dummy_ipv6=fd71:ffff::1

remember() {
	mkdir -p "$state"
	: >"$state/$1"
}

# parent_of DEVICE prints the interface under an rxe device, and nothing for any other.
parent_of() {
	cat "/sys/class/infiniband/$1/parent" 2>/dev/null || true
}

load() {
	[ ! -d "/sys/module/$1" ] || return 0
	command -v modprobe >/dev/null || die "modprobe is missing: install the package kmod"
	modprobe "$@" || die "cannot load the module $1 into kernel $(uname -r). It is in these packages:
  Debian: linux-image-$(dpkg --print-architecture 2>/dev/null || echo amd64), but not its cloud flavour
  Ubuntu: linux-modules-extra-$(uname -r)
  Fedora: kernel-modules-extra
In a container, run this script on the host."
}

make_dummy() {
	if [ ! -e "/sys/class/net/$interface" ]; then
		load dummy numdummies=0
		ip link add "$interface" type dummy
		remember "$device.interface"
	fi
	[ -e "$state/$device.interface" ] || die "$interface exists and is not this script's: name it as INTERFACE to use it"
	ip link set "$interface" up
	ip address replace "$dummy_ipv4/32" dev "$interface"
	if [ "$(cat "/proc/sys/net/ipv6/conf/$interface/disable_ipv6" 2>/dev/null)" = 0 ]; then
		ip address replace "$dummy_ipv6/128" dev "$interface" nodad
	fi
}

# gid_index ADDRESS finds an IPv4 address's GID. For an IPv6 address any routable GID will do.
gid_index() {
	case $1 in
	*:*) pattern='^([23]|f[cd])' ;;
	*) pattern=$(echo "$1" | awk -F. '{ printf ":ffff:%02x%02x:%02x%02x$", $1, $2, $3, $4 }') ;;
	esac
	(cd "/sys/class/infiniband/$device/ports/1/gids" && grep -lsE "$pattern" -- ? ??) | grep -m1 .
}

set_up() {
	own_interface=''
	if [ -z "$interface" ]; then
		interface=$device-net own_interface=yes
		[ ${#interface} -le 15 ] || die "the name $device is too long to name an interface after it"
	elif [ ! -e "/sys/class/net/$interface" ]; then
		die "there is no interface $interface"
	fi
	if [ -e "/sys/class/infiniband/$device" ] && [ "$(parent_of "$device")" != "$interface" ]; then
		die "$device exists and is not on $interface: choose another with --name"
	fi
	[ -z "$own_interface" ] || make_dummy

	address=$(ip -o address show dev "$interface" scope global up | awk '{ sub("/.*", "", $4); print $4; exit }')
	[ -n "$address" ] || die "$interface is down or has no address"

	load ib_uverbs
	if [ ! -d /sys/module/rdma_rxe ]; then
		load rdma_rxe
		remember module
	fi
	load rdma_ucm

	# An interface can carry only one device.
	for path in /sys/class/infiniband/*; do
		[ "$(parent_of "${path##*/}")" != "$interface" ] || device=${path##*/}
	done
	if [ ! -e "/sys/class/infiniband/$device" ]; then
		rdma link add "$device" type rxe netdev "$interface"
		remember "$device.device"
	fi

	deadline=$(($(date +%s) + 20))
	until grep -q ACTIVE "/sys/class/infiniband/$device/ports/1/state" && index=$(gid_index "$address"); do
		[ "$(date +%s)" -lt "$deadline" ] || die "$device has no active port with a GID for $address: has $interface a carrier?"
		sleep 0.1
	done
	echo "$device is ready on $interface: address $address, GID index $index"
}

undo() {
	if [ -e "$state/$device.device" ] && [ -e "/sys/class/infiniband/$device" ]; then
		echo "removing $device, which waits until no program has it open"
		rdma link delete "$device"
	fi
	if [ -e "$state/$device.interface" ] && [ -e "/sys/class/net/$device-net" ]; then
		echo "removing $device-net"
		ip link delete "$device-net"
	fi
	rm -f "$state/$device.device" "$state/$device.interface"
	if [ -e "$state/module" ] && ! cat /sys/class/infiniband/*/parent 2>/dev/null | grep -q .; then
		echo "unloading rdma_rxe"
		[ ! -d /sys/module/rdma_rxe ] || rmmod rdma_rxe
		rm "$state/module"
	fi
	if [ -e "/sys/class/infiniband/$device" ]; then
		echo "$device stays: this script did not make it"
	fi
}

device=rxe0 interface='' action=set_up
while [ $# -gt 0 ]; do
	case $1 in
	-h | --help) usage && exit 0 ;;
	--undo) action=undo ;;
	--name)
		[ $# -ge 2 ] || wrong_usage "--name needs a value"
		device=$2
		shift
		;;
	-*) wrong_usage "unknown option $1" ;;
	*)
		[ -z "$interface" ] || wrong_usage "more than one interface"
		interface=$1
		;;
	esac
	shift
done
case $device in
'' | -* | *[!A-Za-z0-9_-]*) wrong_usage "'$device' is not a device name" ;;
esac
[ "$action" = set_up ] || [ -z "$interface" ] || wrong_usage "--undo takes the device's --name, not an interface"
[ "$(id -u)" = 0 ] || die "this needs root: run it with sudo"
for tool in ip rdma; do
	command -v "$tool" >/dev/null || die "$tool is missing: install the package iproute2"
done
"$action"
