"""Partitions GPUs as a MIG layout in mig-parted's format says, and restores that at each boot.

`change` is the entry point. `state` has the values that describe a GPU and its layout, `placement`
decides where each GPU instance goes, and `apply` has the NVML worker make the changes. `store`
keeps the layout across boots, and `deferral` lists the GPUs that are waiting for the fabric.
"""
