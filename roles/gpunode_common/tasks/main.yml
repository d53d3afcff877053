---
- name: Identify the host
  ansible.builtin.setup:
    gather_subset: ["!all", "!min", distribution, service_mgr]
  when: ansible_facts.distribution is not defined or ansible_facts.service_mgr is not defined

- name: Require a supported distribution
  ansible.builtin.assert:
    that: __gpunode_common_system in __gpunode_common_supported
    fail_msg: >-
      This host runs {{ __gpunode_common_system }}, and gpunode supports
      {{ __gpunode_common_supported | join(', ') }}. Nothing was changed.
      To try anyway, set gpunode_preflight_allow_unsupported to true.
    quiet: true
  when: not gpunode_preflight_allow_unsupported | default(false) | bool

- name: Require gpunode.pyz on the controller
  ansible.builtin.assert:
    that: gpunode_common_payload_file is file
    fail_msg: >-
      There is no {{ gpunode_common_payload_file }}. Run `make deb`, or set gpunode_common_payload.
    quiet: true
