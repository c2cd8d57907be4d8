#!/bin/bash
# Usage: packages.sh [GROUP]...
#
# Install the Debian packages that building needs, and those of the groups
# named.  Needs root or sudo only if one is missing.
set -euo pipefail

major=15
wanted=(build-essential "postgresql-$major" "postgresql-server-dev-$major" libpq-dev libleveldb-dev liblz4-dev libsnappy-dev
	libcurl4-openssl-dev libjansson-dev libpcre2-dev libkrb5-dev libssl-dev libibverbs-dev librdmacm-dev)
harness=(etcd-server etcd-client python3-psycopg python3-psutil)
testers=(python3-pytest python3-pytest-xdist pgbouncer python3-django python3-psycopg2 libfaketime spin git
	python3-pip python3-venv python3-wheel)
if command -v go >/dev/null; then go=(); else go=(golang-go ca-certificates); fi

for group in "$@"; do
	case $group in
	test) wanted+=("${harness[@]}" "${testers[@]}" "${go[@]}" "postgresql-$major-pgtap" libtimezonemap-data) ;;
	demo) wanted+=("${harness[@]}" libtimezonemap-data) ;;
	bench) wanted+=("${harness[@]}" python3-psycopg2 python3-matplotlib libnss-wrapper) ;;
	lint) wanted+=("${harness[@]}" "${go[@]}" clang-format clang-tidy shellcheck mypy python3-venv) ;;
	rdma) wanted+=(qemu-system-x86 busybox-static cpio kmod iproute2 ibverbs-providers) ;;
	fuzz) wanted+=(clang libclang-rt-dev) ;;
	deb) wanted+=(debhelper postgresql-server-dev-all) ;;
	install) wanted+=(git prometheus prometheus-postgres-exporter) ;;
	docker) wanted+=(buildah mmdebstrap iproute2) ;;
	pip) wanted+=(python3-venv ca-certificates) ;;
	source) wanted+=("${harness[@]}" bzip2 pkgconf bison flex zlib1g-dev libxml2-dev) ;;
	*)
		echo "$0: there is no group \"$group\"" >&2
		exit 2
		;;
	esac
done

if ! grep -qs '^VERSION_CODENAME=bookworm$' /etc/os-release; then
	echo "This is not Debian 12, so install the equivalents of these yourself: ${wanted[*]}" >&2
	exit 0
fi

packages=$(dpkg-query --show --showformat='[${db:Status-Status} ${Package}]')
missing=()
for package in "${wanted[@]}"; do
	[[ $packages == *"[installed $package]"* || " ${missing[*]} " == *" $package "* ]] || missing+=("$package")
done
((${#missing[@]} > 0)) || exit 0

if ((EUID != 0)); then
	if ! command -v sudo >/dev/null; then
		echo "These packages are missing: ${missing[*]}" >&2
		echo "There is no sudo, so have root run: $(realpath "$0") $*" >&2
		exit 1
	fi
	echo "Using sudo, since packages are missing." >&2
	exec sudo bash "$0" "$@"
fi

echo "Installing the missing packages: ${missing[*]}" >&2

# Debian would create a PostgreSQL cluster, and start it and the other services.
temporary=()
trap 'rm -f "${temporary[@]}"' EXIT
if [[ ! -e /usr/sbin/policy-rc.d ]]; then
	temporary+=(/usr/sbin/policy-rc.d)
	printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
	chmod 755 /usr/sbin/policy-rc.d
fi
mkdir -p /etc/postgresql-common/createcluster.d
temporary+=(/etc/postgresql-common/createcluster.d/tippy.conf)
echo 'create_main_cluster = false' >/etc/postgresql-common/createcluster.d/tippy.conf

export DEBIAN_FRONTEND=noninteractive
apt-get -qq update
apt-get -qq install --no-install-recommends --no-remove "${missing[@]}"

for package in "${missing[@]}"; do
	if [[ $package =~ ^(etcd-server|pgbouncer|prometheus) ]] && command -v systemctl >/dev/null; then
		systemctl --quiet disable "${package%-server}.service" || true
	fi
done
