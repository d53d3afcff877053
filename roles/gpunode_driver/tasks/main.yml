---
- name: Manage the driver
  when: gpunode_driver_mode == 'manage'
  block:
    - name: Install the driver
      ansible.builtin.include_tasks: install.yml

    - name: Record whether the new driver is in use yet
      ansible.builtin.set_fact:
        gpunode_driver_reboot_required: "{{ gpunode_driver_installation.report.reboot_needed }}"
        __gpunode_driver_is_pending: >-
          {{ gpunode_driver_installation.report.reboot_needed
             or ansible_check_mode and gpunode_driver_installation.report.changed }}

    - name: Say that a reboot is needed
      ansible.builtin.debug:
        msg: >-
          The new driver needs a reboot.
          {{ 'That comes next.' if gpunode_driver_reboot_ok | bool
             else 'Drain the node and reboot it, or set gpunode_driver_reboot_ok.' }}
      when: gpunode_driver_reboot_required

    - name: Reboot into the new driver
      ansible.builtin.include_tasks: reboot.yml
      when: gpunode_driver_reboot_required and gpunode_driver_reboot_ok | bool and not ansible_check_mode

- name: Check the driver
  ansible.builtin.include_tasks: check.yml
  when: not __gpunode_driver_is_pending | default(false)
