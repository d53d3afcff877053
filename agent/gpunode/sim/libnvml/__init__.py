"""A simulated libnvidia-ml.so.1. `library` dispatches calls, and `functions` has the top class.

Its functions are real C function pointers, so pynvml's wrappers, structs and errors all run.
"""
