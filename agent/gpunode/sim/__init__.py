"""Simulates GPU hosts beneath the real agent. Only the command line and gpucheck import this.

`profile` describes a host, `host` installs it, `faults` says what is wrong with it, and `capture`
records a real one. `tree` generates /sys and /proc. `libnvml` stands in for NVML, and `kubelet`
stands in for kubelet. The `amd_` modules are the parts of those that concern AMD's GPUs.
"""
