---
- name: Install another version of the agent, with no drain
  ansible.builtin.import_playbook: _rollout.yml
  vars:
    gpunode_fleet_rollout: {name: upgrade, role: gpunode_agent, tasks: upgrade}
