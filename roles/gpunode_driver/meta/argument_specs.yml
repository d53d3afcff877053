---
argument_specs:
  main:
    short_description: Check the GPU driver, or install a pinned one
    options:
      gpunode_driver_mode:
        description: "`check` only checks the driver. `manage` installs it too."
        type: str
        choices: [check, manage]
        default: check
      gpunode_driver_minimum_version:
        description: Fail below this driver version, in quotes, such as "550.90". When empty, any version is accepted.
        type: str
        default: ""
      gpunode_driver_expected_gpus:
        description: Fail with fewer working GPUs than this. The verify role and the agent apply it too.
        type: int
        default: 1
      gpunode_driver_timeout:
        description: Seconds to wait for the doctor's checks, of which NVML's first answer is the slowest.
        type: int
        default: 150
      gpunode_driver_version:
        description: The NVIDIA driver that `manage` installs, in quotes. It is an exact version, or a branch such as "550".
        type: str
        default: ""
      gpunode_driver_source:
        description: Whether to use the distribution's package names or those of NVIDIA's repository.
        type: str
        choices: [distribution, nvidia]
        default: distribution
      gpunode_driver_flavour:
        description: Which of NVIDIA's kernel modules to install. `auto` chooses by the GPUs' generation.
        type: str
        choices: [auto, open, proprietary]
        default: auto
      gpunode_driver_fabric_manager:
        description: Whether to install Fabric Manager. `auto` installs it on hosts with NVSwitches.
        type: raw
        choices: [auto, true, false]
        default: auto
      gpunode_driver_toolkit_version:
        description: Install this version of NVIDIA's container toolkit too. When empty, it is not installed.
        type: str
        default: ""
      gpunode_driver_packages:
        description: Package names to use in place of the usual ones.
        type: list
        elements: str
        default: []
      gpunode_driver_amd_packages:
        description: For AMD, packages to use in place of the distribution's module and firmware, such as amdgpu-dkms.
        type: list
        elements: str
        default: []
      gpunode_driver_repositories:
        description: apt repositories to add, each as "URI SUITE COMPONENT".
        type: list
        elements: str
        default: []
      gpunode_driver_repository_keys:
        description: The signing keys of those repositories, as ASCII-armoured files on the controller.
        type: list
        elements: str
        default: []
      gpunode_driver_force:
        description: Replace the driver, and reboot if allowed, even while jobs use the GPUs.
        type: bool
        default: false
      gpunode_driver_reboot_ok:
        description: >-
          Reboot when the new driver needs it, without draining the node.
          Otherwise the role says so and sets the fact gpunode_driver_reboot_required.
        type: bool
        default: false
      gpunode_driver_reboot_timeout:
        description: Seconds to wait for the host to come back.
        type: int
        default: 1200
