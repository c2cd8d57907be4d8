#!/bin/bash
# Usage: server.sh DIRECTORY MAJOR | server.sh DIRECTORY assert|psql SOURCE
#
# Install another PostgreSQL in DIRECTORY: a major version from conda-forge, a
# build of SOURCE with assertions, or just its psql.
set -euo pipefail

prefix=$1
server=$2

if [[ $server == assert || $server == psql ]]; then
	source=$(realpath "$3")
	work=$(mktemp -d)
	trap 'rm -rf "$work"' EXIT
	cd "$work"

	# The calling make's flags and level would confuse PostgreSQL's makefiles.
	unset MAKEFLAGS MAKELEVEL MFLAGS
	configure=("$source/configure" --quiet --prefix="$prefix" --without-readline --without-icu --disable-rpath)
	if [[ $server == assert ]]; then
		"${configure[@]}" --enable-cassert --enable-debug --with-lz4 --with-libxml CFLAGS=-O1
		make -s -j"$(nproc)" world-bin
		make -s install-world-bin
	else
		"${configure[@]}" CFLAGS=-O0
		for directory in port common interfaces/libpq fe_utils bin/psql; do
			make -s -j"$(nproc)" -C "src/$directory"
		done
		make -s -C src/bin/psql install
	fi
elif command -v micromamba >/dev/null; then
	micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "postgresql=$server"

	# The server was built against a glibc that still had this header.
	echo '#include <locale.h>' >"$prefix/include/xlocale.h"
else
	echo "Fetching PostgreSQL $server takes micromamba.  Install it, or set PG_CONFIG to a server that you have." >&2
	exit 1
fi
touch "$prefix/installed"
