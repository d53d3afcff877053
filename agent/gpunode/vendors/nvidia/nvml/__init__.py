"""The agent's side of NVML: it starts the worker processes and parses their reports."""
