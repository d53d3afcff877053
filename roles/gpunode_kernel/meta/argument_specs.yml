---
argument_specs:
  main:
    short_description: Load kernel modules and raise the inotify limits, now and at boot
    options:
      gpunode_kernel_modules:
        description: Modules to load. One that is built into the kernel counts as loaded.
        type: list
        elements: str
        default: [br_netfilter, i2c_core, ipmi_msghandler, overlay]
      gpunode_kernel_inotify_instances:
        description: The least value for fs.inotify.max_user_instances. A higher one is kept.
        type: int
        default: 8192
      gpunode_kernel_inotify_watches:
        description: The least value for fs.inotify.max_user_watches. A higher one is kept.
        type: int
        default: 524288
