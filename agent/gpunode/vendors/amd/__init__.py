"""AMD GPUs, which are read through amdgpu's files in sysfs and need no library.

`vendor` puts the interfaces together. `source` polls the `worker` process, which reads `topology`,
`sensors` and `ras`, and `inventory` turns the worker's `report` into GPUs. `log` and `rules` cover
health, and `devices`, `labels` and `metrics` match AMD's device plugin, labeller and exporter.
"""
