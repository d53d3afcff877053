#!/bin/sh
# Rewrites the lock files from pyproject.toml. Pass --upgrade to move to newer releases.
set -eu
cd "$(dirname "$0")/.."

lock() {
    name=$1
    shift
    uv pip compile pyproject.toml --quiet --generate-hashes --no-header --no-annotate \
        --python-version 3.10 --output-file "requirements/$name.txt" "$@"
}

# One version of each library for every Python, so that the tests run what the .deb ships.
lock runtime --universal --fork-strategy fewest "$@"
lock bundle --constraint requirements/runtime.txt --no-emit-package pyyaml "$@"
lock deploy --universal --constraint requirements/runtime.txt --extra ansible "$@"
lock test --universal --constraint requirements/runtime.txt --group test "$@"
lock dev --universal --constraint requirements/deploy.txt --extra ansible --group dev "$@"
