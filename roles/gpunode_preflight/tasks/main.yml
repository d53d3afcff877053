---
- name: Identify the host
  ansible.builtin.setup:
    gather_subset: ["!all", "!min", distribution, service_mgr]

- name: Require a supported distribution
  ansible.builtin.assert:
    that: __gpunode_preflight_system in __gpunode_preflight_supported
    fail_msg: >-
      This host runs {{ __gpunode_preflight_system }}, and gpunode supports
      {{ __gpunode_preflight_supported | join(', ') }}. Nothing was changed.
      To try all the same, set gpunode_preflight_allow_unsupported to true.
    quiet: true
  when: not gpunode_preflight_allow_unsupported | bool

- name: Require systemd
  ansible.builtin.assert:
    that: ansible_facts.service_mgr == 'systemd'
    fail_msg: >-
      This host's services are run by {{ ansible_facts.service_mgr }}, and the agent is a
      systemd unit. Nothing was changed.
    quiet: true
