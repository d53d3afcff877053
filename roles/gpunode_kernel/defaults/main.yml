---
# Described in meta/argument_specs.yml.
gpunode_kernel_modules: [br_netfilter, i2c_core, ipmi_msghandler, overlay]
gpunode_kernel_peermem: false
gpunode_kernel_inotify_instances: 8192
gpunode_kernel_inotify_watches: 524288
gpunode_kernel_open_files: 65536
gpunode_kernel_open_files_hard: 1048576
