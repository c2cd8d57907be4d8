#!/bin/bash
# Usage: source.sh MAJOR DIRECTORY
#
# Unpack PostgreSQL's source, from Debian's source package, as DIRECTORY.  apt
# works on lists of its own here, so this needs no root and changes nothing.
set -euo pipefail

package=postgresql-$1
target=$2

mkdir -p "$(dirname "$target")"
work=$(mktemp -d "$target.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p lists/partial tree

# shellcheck disable=SC2016 # apt fills in these fields.
apt-get indextargets --no-release-info --format 'deb-src $(REPO_URI) $(RELEASE) main' \
	'Identifier: Packages' 'Component: main' | grep -E ' bookworm(-security)? ' | sort -u >sources.list
apt=(-qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$work/lists"
	-o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)")
apt-get "${apt[@]}" update

# A mirror may list a version whose files it lacks.
for version in $(apt-cache "${apt[@]}" showsrc "$package" | sed -n 's/^Version: //p' | sort -urV); do
	if apt-get "${apt[@]}" source --download-only --tar-only "$package=$version"; then
		tar -xf "${package}_${version%%-*}".orig.tar.* -C tree --strip-components=1 --no-same-owner
		mv tree "$target"
		exit 0
	fi
done

echo "Could not fetch Debian's source package $package.  Set PG_SOURCE to a source tree of that version." >&2
exit 1
