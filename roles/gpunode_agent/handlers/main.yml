---
# Exit code 1: the file is good, but holds a change that only a restart applies.
- name: Reload the agent
  ansible.builtin.command:
    argv: [gpunode, config, reload]
  register: __gpunode_agent_reload
  changed_when: true
  failed_when: __gpunode_agent_reload.rc > 1
  notify: Restart the agent if the reload was not enough

- name: Restart the agent if the reload was not enough
  ansible.builtin.systemd_service:
    name: gpunode.service
    state: restarted
  when: __gpunode_agent_reload.rc == 1
