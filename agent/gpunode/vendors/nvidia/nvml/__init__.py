"""The agent's side of NVML, which only worker processes call.

`report` defines the messages, and `client` talks to one worker. `reader` reads all GPUs through
workers, with `isolation` to record the GPUs that make a worker fail, and `retries` and
`slow_attach` to bring those GPUs back.
"""
