---
argument_specs:
  main:
    short_description: Have containerd running with its CRI plugin, and never restart it
    options:
      gpunode_runtime_service:
        description: containerd's unit. A host without it, such as one with k3s, is left alone.
        type: str
        default: containerd.service
      gpunode_runtime_socket:
        description: containerd's socket.
        type: str
        default: /run/containerd/containerd.sock
