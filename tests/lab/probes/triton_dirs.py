"""Runs in a container: prints each libcuda that Triton's own libcuda_dirs() leads to.

The function is taken from Triton's source, since importing its module needs a compiler of 400 MB.
"""

import ast
import functools
import os
import subprocess
import sys
from pathlib import Path

sys.path.append("/opt/triton")
knobs = __import__("knobs")

module = ast.parse(Path("/opt/triton/driver.py").read_text())
module.body = [node for node in module.body if getattr(node, "name", "") == "libcuda_dirs"]
names = {"functools": functools, "os": os, "subprocess": subprocess, "knobs": knobs}
exec(compile(module, "driver.py", "exec"), names)
# Triton links with -lcuda, which needs this name.
print(*(path for each in names["libcuda_dirs"]() for path in Path(each).glob("libcuda.so")))
