---
# Described in meta/argument_specs.yml.
gpunode_runtime_restart: true
gpunode_runtime_set_default: false
gpunode_runtime_config: ""
gpunode_runtime_service: ""
gpunode_runtime_socket: ""
