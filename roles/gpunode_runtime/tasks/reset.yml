---
- name: Restore the container runtime's configuration
  gpunode_command:
    command: [runtime, revert]
    mode: change
    options:
      no-restart: "{{ not gpunode_runtime_restart | bool }}"
