---
- name: Remove the files that load modules and raise limits
  gpunode_command:
    command: [kernel, revert]
    mode: change
