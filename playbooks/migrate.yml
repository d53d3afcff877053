---
- name: Migrate the GPUs from the running device plugin to gpunode
  ansible.builtin.import_playbook: _rollout.yml
  vars:
    gpunode_fleet_rollout:
      name: "{{ 'shadow' if gpunode_migrate_shadow_only | default(false) | bool else 'migration' }}"
      role: gpunode_migrate
