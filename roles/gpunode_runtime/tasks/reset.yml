---
- name: Restore the container runtime's configuration
  ansible.builtin.import_role:
    name: gpunode_common
    tasks_from: change
  vars:
    __gpunode_common_purpose: restore the container runtime's configuration
    __gpunode_common_arguments: >-
      {{ ['runtime', 'revert'] + ([] if gpunode_runtime_restart | bool else ['--no-restart']) }}
