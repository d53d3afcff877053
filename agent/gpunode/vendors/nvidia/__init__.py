"""All code that is specific to NVIDIA. `vendor` ties it together.

Observing: `source` polls NVML (`nvml`, `worker`) and the kernel (`kernel`), and `inventory`
combines the two. `log` parses Xids from the kernel log, `probes` evaluates readings, and `rules`
says what each means.

Advertising: `devices` lists the devices, `container_edits` finds what containers need
(`driver_files`, `cdi_hooks`, `hook`), and `strategies` reproduces the responses of NVIDIA's device
plugin. `labels` and `metrics` follow gpu-feature-discovery and dcgm-exporter.

Commands: `checks` has the doctor's checks, `install` installs the driver, and `mig` partitions
GPUs.
"""
