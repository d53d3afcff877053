---
- name: Require an agent, and an image for the test pod
  ansible.builtin.assert:
    that:
      - gpunode_fleet_run.status | length > 0
      - gpunode_verify_pod_image | default('') | length > 0 or gpunode_upgrade_without_pod | bool
    fail_msg: >-
      {{ 'Set gpunode_verify_pod_image, or gpunode_upgrade_without_pod.' if gpunode_fleet_run.status
         else 'The agent does not answer. See `systemctl status gpunode`.' }}
    quiet: true

- name: Resolve and download all packages, while the pods still run
  ansible.builtin.include_tasks: packages.yml
  vars:
    __gpunode_upgrade_download_only: true

- name: Drain the node, pause the agent, and wait for the last job to close the driver
  gpunode_rollout:
    step: prepare
    run: "{{ gpunode_fleet_run }}"
    evict_all: true
    idle_timeout: "{{ gpunode_upgrade_idle_timeout }}"
  when: __gpunode_upgrade_has_changes or __gpunode_upgrade_needs_reboot

# This runs even if nothing is due, because a run that was killed may have left the pins unwritten.
- name: Install the packages
  ansible.builtin.include_tasks: packages.yml
  vars:
    __gpunode_upgrade_download_only: false
  when: not ansible_check_mode

- name: Reboot into the new driver or kernel
  when: __gpunode_upgrade_needs_reboot and not ansible_check_mode
  block:
    - name: Reboot, unless the GPUs would not come back
      ansible.builtin.include_role:
        name: gpunode_driver
        tasks_from: reboot

    - name: Compare what runs with what is installed
      ansible.builtin.include_tasks: packages.yml
      vars:
        __gpunode_upgrade_download_only: true

- name: Stop if the host still needs a reboot
  ansible.builtin.fail:
    msg: The host has come back with its old driver or kernel. Check `gpunode doctor` and its boot loader.
  when: __gpunode_upgrade_needs_reboot and not ansible_check_mode
