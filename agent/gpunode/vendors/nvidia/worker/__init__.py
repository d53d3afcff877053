"""The NVML worker, a child process that holds all the code that calls NVML.

A hung NVML call cannot be cancelled, but a process can be killed. `session` is the entry point. It
reads GPUs with `telemetry`, `structure`, `meters`, `gpm` and `processes`, receives events with
`listener`, and changes MIG configurations with `mig`.
"""
