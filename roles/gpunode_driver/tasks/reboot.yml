---
- name: Ask whether the GPUs would survive it
  ansible.builtin.import_role:
    name: gpunode_common
    tasks_from: doctor

- name: Stop where they would not
  ansible.builtin.import_role:
    name: gpunode_common
    tasks_from: refuse
  vars:
    __gpunode_common_purpose: reboot into a kernel that cannot drive the GPUs
    __gpunode_common_findings: >-
      {{ __gpunode_common_diagnosis.findings | selectattr('link', '==', 'reboot') | list }}

- name: Reboot the host
  ansible.builtin.reboot:
    msg: gpunode reboots this host for its new GPU driver
    reboot_timeout: "{{ gpunode_driver_reboot_timeout }}"

- name: Note that the new driver is in use
  ansible.builtin.set_fact:
    gpunode_driver_reboot_required: false
    __gpunode_driver_is_pending: false
