---
# One scenario on one VM, since a boot under emulation costs more than most checks.
dependency:
  enabled: false
prerun: false
driver:
  name: default
  options:
    managed: true
platforms:
  - name: gpu-1
    groups: [gpu_nodes]
provisioner:
  name: ansible
  playbooks:
    converge: ../../../playbooks/site.yml
  config_options:
    defaults:
      callback_result_format: yaml
      timeout: 120
    ssh_connection:
      pipelining: true
  inventory:
    group_vars:
      gpu_nodes:
        gpunode_agent_config: {simulate: h100x8}
        gpunode_driver_expected_gpus: 8
        gpunode_driver_minimum_version: "550.90"
        gpunode_verify_timeout: 300
verifier:
  name: testinfra
  options:
    verbose: true
    timeout: "1200"
    durations: "10"
    m: ${LAB_TESTS:-not slow}
scenario:
  # The first destroy clears what Molecule remembers of a run that was cut short.
  test_sequence: [destroy, create, converge, idempotence, side_effect, verify, destroy]
