---
- name: Check the driver, the fabric and the next boot
  ansible.builtin.include_role:
    name: gpunode_driver
    tasks_from: check
  vars:
    gpunode_driver_mode: manage
