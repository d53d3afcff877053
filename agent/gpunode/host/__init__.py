"""Reads and changes the Linux host, with no knowledge of any GPU vendor.

`pci`, `kmsg`, `aer` and `devices` cover the hardware as the kernel shows it. `boot`, `modules` and
`sysctl` cover the kernel. `processes`, `pods`, `programs` and `systemd` cover what runs. `changes`,
`originals` and `locks` serve the commands that change the host, among them those built on `apt` and
`tuning`.
"""
