#!/bin/sh
# The guest's first process. It makes a root out of the host's, with all changes kept in memory,
# and starts the agent there. /config sets what is used below.
set -e
modules='' module_dir='' agent='' side='' foreign=''
# shellcheck source=/dev/null
. /config

for module in $modules; do
	case $module in
	dummy.ko) insmod "/$module" numdummies=0 ;;
	*) insmod "/$module" ;;
	esac
done

mkdir /host /memory /new
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000,access=any,noxattr host /host
mount -t tmpfs -o mode=755 memory /memory
mkdir /memory/written /memory/work /memory/bin
mount -t overlay -o lowerdir=/host,upperdir=/memory/written,workdir=/memory/work root /new
cd /new
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t devtmpfs dev dev
mount -t cgroup2 cgroup2 sys/fs/cgroup
# The kernel patches its own code when it first needs each of TCP's hash secrets, and QEMU can
# kill it if another CPU runs that code then. So refused connections need them first.
ip link set lo up
for loopback in 127.0.0.1 ::1; do
	: | nc "$loopback" 1 2>dev/null || true
done
for cpu in sys/devices/system/cpu/cpu[1-9]*/online; do
	[ ! -e "$cpu" ] || echo 1 >"$cpu"
done
mkdir .guest
cp /bin/sh /memory/busybox
mount -o move /memory .guest

# Raising the hard limit, which dash and busybox both can.
# shellcheck disable=SC3045
ulimit -n 1048576
export PURERDMA_AGENT="$side" PURERDMA_MODULES="$module_dir" PURERDMA_FOREIGN="$foreign"
# The shell stays process 1 and reaps orphans.
# shellcheck disable=SC2016
exec switch_root /new /.guest/busybox sh -c '"$0"; echo "the agent ended with status $?"' "$agent"
