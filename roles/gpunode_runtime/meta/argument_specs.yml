---
argument_specs:
  main:
    short_description: Configure kubelet's container runtime for GPU containers
    options:
      gpunode_runtime_restart:
        description: >-
          Restart containerd when its configuration changes, which leaves containers running.
          When false, the restart is left to a later run where this is true.
        type: bool
        default: true
      gpunode_runtime_set_default:
        description: >-
          Make nvidia the default handler. Then any image that sets NVIDIA_VISIBLE_DEVICES=all sees
          every GPU, unless the toolkit is told otherwise.
        type: bool
        default: false
      gpunode_runtime_config:
        description: containerd's configuration file. When empty, it is detected.
        type: str
        default: ""
      gpunode_runtime_service:
        description: containerd's systemd unit. When empty, it is detected.
        type: str
        default: ""
      gpunode_runtime_socket:
        description: containerd's socket. When empty, it is detected.
        type: str
        default: ""
