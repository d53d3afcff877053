"""Prints a payload's build ID, and warns if it differs from the checkout's. Needs only Python."""

import sys
import zipfile

from gpunode.gpucheck.build import build_id


def identify(payload: str) -> str:
    try:
        with zipfile.ZipFile(payload) as archive:
            packed = build_id(zipfile.Path(archive, "gpunode/"))
    except (OSError, zipfile.BadZipFile) as error:
        sys.exit(f"{payload} cannot be read: {error}. Run `make deb`.")
    if packed == (current := build_id()):
        return f"{payload} is build {packed}, the same as this checkout."
    return (
        f"WARNING: {payload} is stale. It is build {packed}, and this checkout is {current}. "
        "Run `make deb` to check the checkout's code."
    )


if __name__ == "__main__":
    print(identify(sys.argv[1]), file=sys.stderr)
