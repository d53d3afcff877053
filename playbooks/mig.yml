---
- name: Partition the GPUs by a MIG layout
  ansible.builtin.import_playbook: _rollout.yml
  vars:
    gpunode_fleet_rollout: {name: mig, role: gpunode_mig}
