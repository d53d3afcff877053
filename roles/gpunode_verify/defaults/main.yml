---
# Described in meta/argument_specs.yml.
gpunode_verify_cluster: true
gpunode_verify_timeout: 120
