---
# Described in meta/argument_specs.yml.
gpunode_driver_minimum_version: ""
gpunode_driver_expected_gpus: 1
gpunode_driver_timeout: 150
