---
# Described in meta/argument_specs.yml.
gpunode_preflight_allow_unsupported: false
gpunode_preflight_ignore: []
