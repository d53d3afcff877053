#!/bin/sh
# Verifies this offline bundle, and installs its gpunode package or the one given as an argument.
# Dependencies come only from the bundle, so no other apt repository is used.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
[ $# -gt 0 ] || set -- "$here"/gpunode_*.deb
package=$(realpath "$1")
(cd "$here" && sha256sum --quiet --strict --check SHA256SUMS) || {
    echo "This archive is damaged, so nothing was installed. Copy it again." >&2
    exit 1
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$scratch/lists/partial"
ln -s "$here/packages" "$scratch/packages"
echo "deb [trusted=yes] file:$scratch/packages ./" >"$scratch/sources.list"

apt() {
    apt-get --yes -o DPkg::Lock::Timeout=300 -o APT::Sandbox::User=root \
        -o Dir::Etc::SourceList="$scratch/sources.list" -o Dir::Etc::SourceParts=/dev/null \
        -o Dir::State::Lists="$scratch/lists" -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache= "$@"
}
apt -qq update
# On Ubuntu, apt would otherwise restart any service that uses an outdated library.
export NEEDRESTART_SUSPEND=1
apt install --allow-downgrades --no-remove --no-install-recommends "$package"
