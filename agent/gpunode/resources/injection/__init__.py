"""Gives containers their GPUs: through CDI, through the vendor's runtime, or directly.

`preparer` keeps the host ready, through `staging` (stable paths) and `cdi` (specs, with `hooks`).
`cdi_watch` finds out whether CDI works on this host, and `edits` builds the container edits.
"""
