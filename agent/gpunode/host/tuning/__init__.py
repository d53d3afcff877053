"""Loads kernel modules and raises limits, both on the running host and for every boot.

`apply` has the two commands. `boot_modules`, `system_limits` and `unit_limits` each add to the
`plan` that it applies.
"""
