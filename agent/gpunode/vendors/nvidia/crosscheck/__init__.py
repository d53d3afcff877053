"""The NVIDIA part of `gpunode gpu-check`: compares gpunode's values with nvidia-smi and libcuda.

`smi` runs nvidia-smi, and `comparison` compares one value with its output. `readings`, `labels` and
`dcgm` list the values. `container` checks what a pod would get. `host` finds the driver.
"""
