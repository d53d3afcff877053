---
# Installs the driver and the kernel, or with __gpunode_upgrade_download_only just fetches them.
# The driver comes first, since the old one may not build for the new kernel.
- name: Fetch or install the driver
  ansible.builtin.include_role:
    name: gpunode_driver
    tasks_from: install
  vars:
    gpunode_driver_download_only: "{{ __gpunode_upgrade_download_only }}"
  when: __gpunode_upgrade_has_driver | bool

- name: Fetch or install the kernel
  gpunode_command:
    command: "{{ ['kernel', 'install'] + gpunode_upgrade_kernel_packages }}"
    mode: change
    options:
      download-only: "{{ __gpunode_upgrade_download_only | bool }}"
  register: __gpunode_upgrade_kernel

- name: Record whether there are changes, and whether the host needs a reboot
  ansible.builtin.set_fact:
    __gpunode_upgrade_has_changes: "{{ __gpunode_upgrade_reports | map(attribute='changed') is any }}"
    __gpunode_upgrade_needs_reboot: "{{ __gpunode_upgrade_reports | map(attribute='reboot_needed') is any }}"
