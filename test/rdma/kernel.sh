#!/bin/bash
# Usage: kernel.sh DIRECTORY
#
# Make DIRECTORY with Debian's kernel, "vmlinuz", and under "modules" what a
# guest needs for 9p and soft-RoCE, numbered in the order of loading.  The
# package is only unpacked, so this needs no root and changes nothing.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

target=$1
mkdir -p "$(dirname "$target")"
work=$(mktemp -d "$target.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"

package=$(apt-cache depends linux-image-amd64 | awk '$1 == "Depends:" { print $2; exit }')
version=${package#linux-image-}
apt-get -qq -o "APT::Sandbox::User=$(id -un)" download "$package"

mkdir -p tree result/modules
dpkg-deb --fsys-tarfile ./*.deb | tar -x -C tree --wildcards './boot/vmlinuz-*' '*/modules.*' '*/kernel/crypto/*' \
	'*/kernel/lib/*' '*/kernel/net/*' '*/kernel/fs/9p/*' '*/kernel/fs/netfs/*' '*/kernel/fs/fscache/*' \
	'*/kernel/fs/configfs/*' '*/drivers/virtio/*' '*/drivers/infiniband/*' '*/drivers/net/dummy.ko'
depmod --basedir tree "$version"

number=10
for module in $(modprobe --dirname tree --set-version "$version" --show-depends --all \
	virtio_pci 9pnet_virtio 9p crc32_generic rdma_rxe rdma_ucm dummy | awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
	cp "$module" "result/modules/$((number++))-$(basename "$module")"
done
cp "tree/boot/vmlinuz-$version" result/vmlinuz
mv result "$target"
