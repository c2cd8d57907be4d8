#!/bin/busybox sh
# shellcheck shell=dash
#
# The guest's first process.  It runs /command in the host's files, which it can
# only read, with one network link that leads nowhere and has an RDMA device.

/bin/busybox --install -s /bin
trap 'poweroff -f' EXIT
set -e

mkdir -p /proc /host
mount -t proc proc /proc
for module in /modules/*; do
	insmod "$module"
done

mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mkdir /host/dev/shm
mount -t tmpfs -o size=90% tmpfs /host/dev/shm

# The address is of those that are kept for documentation.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
chroot /host /bin/sh -ec '
	ip link set lo up
	ip link add d0 mtu 9000 type dummy
	ip address add 192.0.2.1/24 dev d0
	ip link set d0 up
	rdma link add rxe0 type rxe netdev d0
	chmod 666 /dev/infiniband/*'

ulimit -l unlimited
chroot /host /bin/sh -c "$(cat /command)"
echo "The guest has passed."
