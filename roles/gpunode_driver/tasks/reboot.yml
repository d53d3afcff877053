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
    __gpunode_common_purpose: reboot under jobs, or into a kernel that cannot drive the GPUs
    __gpunode_common_findings: >-
      {{ __gpunode_common_diagnosis.findings | selectattr('link', '==', 'reboot')
         | rejectattr('id', 'in', ['reboot.gpus_in_use'] if gpunode_driver_force | bool else [])
         | list }}

- name: Reboot the host
  ansible.builtin.reboot:
    msg: gpunode reboots this host for its new GPU driver
    reboot_timeout: "{{ gpunode_driver_reboot_timeout }}"

# ssh is back long before Fabric Manager has set the switches up.
- name: Wait for the boot to end
  ansible.builtin.command:
    argv: [timeout, "{{ gpunode_driver_reboot_timeout }}", systemctl, is-system-running, --wait]
  changed_when: false
  failed_when: false  # The doctor judges what came of it.

- name: Note that the new driver is in use
  ansible.builtin.set_fact:
    gpunode_driver_reboot_required: false
    __gpunode_driver_is_pending: false
