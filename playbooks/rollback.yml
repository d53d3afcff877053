---
- name: Return the GPUs to the device plugin that had them before the migration
  ansible.builtin.import_playbook: _rollout.yml
  vars:
    gpunode_fleet_rollout: {name: rollback, role: gpunode_migrate, tasks: rollback}
