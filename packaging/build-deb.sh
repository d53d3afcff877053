#!/bin/sh
# Builds dist/gpunode_<version>_all.deb, and the same code as dist/gpunode.pyz for the roles.
# The only downloads are the hash-pinned wheels. If both files are up to date, it builds nothing.
set -eu
cd "$(dirname "$0")/.."
python=${1:?usage: build-deb.sh PYTHON-WITH-PIP}

checksums() {
    find "$@" -name __pycache__ -prune -o -type f -exec sha256sum {} + | LC_ALL=C sort
}

mkdir -p build dist
# Tests that run in parallel may both ask for the package.
exec 9>build/deb.lock
flock --wait 600 9
inputs=$(checksums agent/gpunode packaging requirements/bundle.txt)
record() {
    echo "$inputs"
    checksums dist | grep -E ' dist/gpunode(_.*[.]deb|[.]pyz)$' || true
}
if record | cmp -s - build/deb/checksums; then
    ls dist/gpunode_*.deb dist/gpunode.pyz
    exit
fi

if ! command -v dpkg-buildpackage >/dev/null || ! dpkg-checkbuilddeps packaging/debian/control; then
    echo "Build tools are missing. Run: apt install build-essential debhelper dh-python" >&2
    exit 1
fi

source=build/deb/gpunode
rm -rf build/deb
mkdir -p "$source"
cp -r packaging/debian packaging/launcher packaging/gpunode.8 packaging/config.yaml "$source"
tar -c -C agent --exclude=__pycache__ gpunode | tar -x -C "$source"
"$python" -m pip download --quiet --dest "$source/wheels" \
    --require-hashes --no-deps --requirement requirements/bundle.txt \
    --only-binary :all: --platform any --implementation py --python-version 3.10

(cd "$source" && PATH=/usr/sbin:/usr/bin:/sbin:/bin dpkg-buildpackage --build=binary --no-sign) \
    >build/deb/build.log 2>&1 || { cat build/deb/build.log >&2; exit 1; }
rm -f dist/gpunode_*.deb
mv build/deb/gpunode_*.deb dist/
"$python" packaging/payload/build.py "$source/debian/gpunode" dist/gpunode.pyz
record >build/deb/checksums
ls dist/gpunode_*.deb dist/gpunode.pyz
