---
- name: Ask the doctor whether the GPUs would come back from a reboot
  ansible.builtin.import_role:
    name: gpunode_common
    tasks_from: doctor

- name: Stop if the reboot would harm a job or lose the GPUs
  ansible.builtin.import_role:
    name: gpunode_common
    tasks_from: refuse
  vars:
    gpunode_common_refused_action: reboot while jobs run, or into a kernel that cannot drive the GPUs
    gpunode_common_findings: >-
      {{ gpunode_common_diagnosis.findings | selectattr('link', '==', 'reboot')
         | rejectattr('id', 'in', ['reboot.gpus_in_use'] if gpunode_driver_force | bool else [])
         | list }}

- name: Reboot the host
  ansible.builtin.reboot:
    msg: gpunode reboots this host for its new GPU driver
    reboot_timeout: "{{ gpunode_driver_reboot_timeout }}"

# ssh is back long before Fabric Manager has set up the NVSwitches.
- name: Wait until the boot has finished
  ansible.builtin.command:
    argv: [timeout, "{{ gpunode_driver_reboot_timeout }}", systemctl, is-system-running, --wait]
  changed_when: false
  failed_when: false  # A unit that failed matters only if the doctor's next check says so.

- name: Record that the new driver is in use
  ansible.builtin.set_fact:
    gpunode_driver_reboot_required: false
    __gpunode_driver_is_pending: false
