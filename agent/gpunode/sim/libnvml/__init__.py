"""Stands in for libnvidia-ml.so.1.

Its functions are real C function pointers, so pynvml's wrappers, structs and errors all run.
"""
