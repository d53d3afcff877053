"""Decides what to advertise, from the GPUs, their health, the config and the allocations.

`builder` runs the steps in order. `profiles` selects the config profile, `pools` assigns devices to
resources, `transitions` delays changes that would affect running pods, `injection` prepares the
host, and `vendor_resources` groups the devices and has `mps` run their daemons. `store` saves the
result for the next start. `placement` chooses among free devices for the device plugin.
"""
