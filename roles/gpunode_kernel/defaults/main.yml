---
# Described in meta/argument_specs.yml.
gpunode_kernel_modules: [br_netfilter, i2c_core, ipmi_msghandler, overlay]
gpunode_kernel_inotify_instances: 8192
gpunode_kernel_inotify_watches: 524288
