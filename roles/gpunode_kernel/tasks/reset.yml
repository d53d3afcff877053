---
- name: Remove the module and limit files
  ansible.builtin.import_role:
    name: gpunode_common
    tasks_from: change
  vars:
    __gpunode_common_purpose: remove the module and limit files
    __gpunode_common_arguments: [kernel, revert]
