"""Installs Debian packages with the host's own apt and dpkg.

`workspace` runs apt, and `transaction` describes what apt is asked to do and what it would do.
`additions` is the simple case of installing a few packages. `packages` reads dpkg's database, and
`sources` and `keys` add repositories.
"""
