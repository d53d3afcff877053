---
- name: Install another driver or kernel, and reboot
  ansible.builtin.import_playbook: _rollout.yml
  vars:
    gpunode_fleet_rollout: {name: upgrade-driver, role: gpunode_upgrade, checks: check}
