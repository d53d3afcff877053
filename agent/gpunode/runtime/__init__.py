"""Finds, checks and configures the container runtime that kubelet uses: containerd or CRI-O.

`discovery` finds the runtime, `cri` queries it, and `checks` holds the doctor's checks. `configure`
and `revert` are the two commands. They plan edits with `containerd`, `crio`, `distributions` and
`k0s`, and apply them with `transaction`, which restarts the runtime and rolls back on failure.
"""
