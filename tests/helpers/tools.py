import os
import shutil

import pytest


def need(*programs):
    """Skip without these programs, except in CI, where a skip would hide a missing install."""
    if missing := [program for program in programs if not shutil.which(program)]:
        skip_unless_ci(f"needs {', '.join(missing)}")


def need_root():
    if os.geteuid():
        skip_unless_ci("needs root")


def skip_unless_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
