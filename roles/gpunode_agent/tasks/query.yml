---
- name: Ask dpkg what is installed
  ansible.builtin.command:
    argv: [dpkg-query, --show, "--showformat=${db:Status-Status} ${Version}", gpunode]
  register: __gpunode_agent_dpkg
  changed_when: false
  failed_when: __gpunode_agent_dpkg.rc > 1
  check_mode: false
