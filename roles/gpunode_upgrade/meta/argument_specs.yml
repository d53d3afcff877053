---
argument_specs:
  main:
    short_description: Upgrade the GPU driver or the kernel, with a drain and a reboot
    options:
      gpunode_upgrade_kernel_packages:
        description: >-
          Kernel packages for upgrade_driver.yml to install or upgrade, such as linux-image-amd64.
        type: list
        elements: str
        default: []
      gpunode_upgrade_idle_timeout:
        description: Seconds to wait, after the drain, for the last process to close the GPUs.
        type: int
        default: 120
      gpunode_upgrade_without_pod:
        description: >-
          Let upgrade_driver.yml run with no gpunode_verify_pod_image, and so with no test pod.
        type: bool
        default: false
