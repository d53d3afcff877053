"""The doctor's checks of NVIDIA's driver, which `diagnostics` lists.

Each of `module`, `library`, `devices`, `fabric` and `reboot` checks one of the doctor's stages.
`loading` says why a module cannot run the GPUs, for both the running kernel and the next one.
"""
