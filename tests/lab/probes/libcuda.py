"""Runs in a container: prints the CUDA version of each libcuda that the loader chooses."""

import ctypes

versions = set()
for name in ("libcuda.so.1", "libcuda.so"):
    version = ctypes.c_int()
    ctypes.CDLL(name).cuDriverGetVersion(ctypes.byref(version))
    versions.add(f"{version.value // 1000}.{version.value % 1000 // 10}")
print(*sorted(versions))
