---
argument_specs:
  main:
    short_description: Let the runtime that kubelet uses give GPUs to containers
    options:
      gpunode_runtime_restart:
        description: >-
          Restart containerd when its configuration changes, which leaves containers running.
          If not, a later run that may restart it does.
        type: bool
        default: true
      gpunode_runtime_set_default:
        description: >-
          Make nvidia the default handler. Then any image that sets NVIDIA_VISIBLE_DEVICES=all sees
          every GPU, unless the toolkit is told otherwise.
        type: bool
        default: false
      gpunode_runtime_config:
        description: containerd's configuration file. When empty, it is found.
        type: str
        default: ""
      gpunode_runtime_service:
        description: containerd's unit. When empty, it is found.
        type: str
        default: ""
      gpunode_runtime_socket:
        description: containerd's socket. When empty, it is found.
        type: str
        default: ""
