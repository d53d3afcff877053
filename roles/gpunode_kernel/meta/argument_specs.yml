---
argument_specs:
  main:
    short_description: Load kernel modules and raise limits, now and at boot
    options:
      gpunode_kernel_modules:
        description: >-
          Modules to load, besides those that the GPUs need. One that is built in counts as loaded.
        type: list
        elements: str
        default: [br_netfilter, i2c_core, ipmi_msghandler, overlay]
      gpunode_kernel_peermem:
        description: Load nvidia-peermem, for GPUDirect RDMA without DMA-BUF. It needs NVIDIA's OFED.
        type: bool
        default: false
      gpunode_kernel_inotify_instances:
        description: The minimum for fs.inotify.max_user_instances. A higher one is kept.
        type: int
        default: 8192
      gpunode_kernel_inotify_watches:
        description: The minimum for fs.inotify.max_user_watches. A higher one is kept.
        type: int
        default: 524288
      gpunode_kernel_open_files:
        description: >-
          The minimum soft limit of open files for the runtime, kubelet and the agent.
          New containers inherit the runtime's.
        type: int
        default: 65536
      gpunode_kernel_open_files_hard:
        description: The minimum hard limit of open files for the same services, and the minimum for fs.nr_open and fs.file-max.
        type: int
        default: 1048576
