---
- name: Run the doctor, unless preflight has and nothing was installed since
  ansible.builtin.include_role:
    name: gpunode_common
    tasks_from: doctor
  when: gpunode_common_diagnosis is not defined or gpunode_driver_mode == 'manage'

- name: Stop if the driver does not work
  ansible.builtin.import_role:
    name: gpunode_common
    tasks_from: refuse
  vars:
    gpunode_common_refused_action: continue without a working driver
    gpunode_common_findings: >-
      {{ __gpunode_driver_faults + (__gpunode_driver_reboot_risks if gpunode_driver_mode == 'manage' else []) }}
