"""Installs NVIDIA's driver as a set of Debian packages that are pinned and held at one version.

`installer` is the entry point. `plan` turns the user's `request` and the hardware's `needs`
into one apt transaction, with the help of `names`, `catalogue`, `per_kernel` and `replacements`.
`guards` refuses a harmful transaction. `nouveau`, `switch_modules` and `services` set up the host
around the packages.
"""
