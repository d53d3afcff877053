"""Building blocks that the other packages share.

`clock` and `root` are the sources of time and host paths that tests replace. `status_store` and
`watchable` pass values between tasks, `state_file` stores state, and `worker_client` and
`worker_server` run driver calls in a child process.
"""
