---
- name: Install the driver
  ansible.builtin.include_tasks: manage.yml
  when: gpunode_driver_mode == 'manage'

- name: Check the driver
  ansible.builtin.include_tasks: check.yml
  when: not __gpunode_driver_is_pending | default(false)
