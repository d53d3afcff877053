---
# Described in meta/argument_specs.yml.
gpunode_runtime_service: containerd.service
gpunode_runtime_socket: /run/containerd/containerd.sock
