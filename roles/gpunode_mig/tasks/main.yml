---
- name: Require a file of MIG layouts
  ansible.builtin.assert:
    that: gpunode_mig_file | expanduser is file
    fail_msg: Set gpunode_mig_file to the absolute path of a file on the controller.
    quiet: true

- name: Record the file's checksum
  ansible.builtin.stat:
    path: "{{ __gpunode_mig_files.gpunode_mig_file }}"
  register: __gpunode_mig_planned
  delegate_to: localhost
  become: false

- name: Plan the change
  gpunode_command:
    command: "{{ ['mig', 'plan'] + __gpunode_mig_choice }}"
    controller_files: "{{ __gpunode_mig_files }}"
  register: __gpunode_mig_plan

- name: Show the plan  # noqa: no-handler (it must come before the change)
  ansible.builtin.debug:
    msg: "{{ ['Would '] | product(__gpunode_mig_plan.report.actions) | map('join') | list + __gpunode_mig_plan.report.notes }}"
  changed_when: ansible_check_mode
  when: __gpunode_mig_plan.report.changed

- name: Cordon the node, and evict only the pods on the GPUs that change
  gpunode_rollout:
    step: prepare
    run: "{{ gpunode_fleet_run }}"
    evict: "{{ __gpunode_mig_plan.report.pods }}"
  when: __gpunode_mig_plan.report.changed or __gpunode_mig_plan.report.pods | length > 0

- name: Read the file's checksum again, since an eviction can take long
  ansible.builtin.stat:
    path: "{{ __gpunode_mig_files.gpunode_mig_file }}"
  register: __gpunode_mig_now
  delegate_to: localhost
  become: false

- name: Require that the file is still the one that was planned
  ansible.builtin.assert:
    that: __gpunode_mig_now.stat.checksum | default('') == __gpunode_mig_planned.stat.checksum
    fail_msg: "{{ gpunode_mig_file }} has changed since the plan was made. Run this again."
    quiet: true

# This runs even if the plan is empty, because it also ends the pause of a run that was killed.
- name: Apply the layout
  gpunode_command:
    command: "{{ ['mig', 'apply'] + __gpunode_mig_choice }}"
    controller_files: "{{ __gpunode_mig_files }}"
    mode: apply
  register: __gpunode_mig_apply
  when: not ansible_check_mode

- name: Reboot if the MIG mode cannot change otherwise
  when: not ansible_check_mode and __gpunode_mig_apply.report.reboot_needed
  block:
    - name: Require permission to reboot
      ansible.builtin.assert:
        that: gpunode_driver_reboot_ok | default(false) | bool
        fail_msg: "{{ __gpunode_mig_apply.report.warnings | join(' ') }} Set gpunode_driver_reboot_ok, and run this again."
        quiet: true

    - name: Drain the node
      gpunode_rollout:
        step: prepare
        run: "{{ gpunode_fleet_run }}"
        evict_all: true

    - name: Reboot, which applies the stored layout
      ansible.builtin.include_role:
        name: gpunode_driver
        tasks_from: reboot

    - name: Compare the GPUs with the stored layout
      gpunode_command:
        command: [mig, plan]
      register: __gpunode_mig_rest

    - name: Require that the reboot has applied the layout
      ansible.builtin.assert:
        that: not __gpunode_mig_rest.report.changed
        fail_msg: >-
          The reboot has not applied the layout.
          These steps remain: {{ __gpunode_mig_rest.report.actions | join('; ') }}.
        quiet: true
