---
- name: Compare the agent with the old plugin
  ansible.builtin.command:
    argv: "{{ ['gpunode', 'diff'] + ['--metrics'] | product(__gpunode_migrate_stack.exporters) | flatten }}"
  register: __gpunode_migrate_diff
  changed_when: false
  failed_when: not __gpunode_migrate_diff.stdout
  check_mode: false

- name: Show what would change
  ansible.builtin.debug:
    msg: "{{ __gpunode_migrate_diff.stdout }}"

- name: Stop if a job would not survive the migration
  when: __gpunode_migrate_diff.rc == 2 and not ansible_check_mode
  block:
    - name: List the obstacles
      gpunode_command:
        command: [diff]
      register: __gpunode_migrate_refusal

    - name: Refuse to migrate
      ansible.builtin.fail:
        msg: >-
          A job would not survive the migration: {{ __gpunode_migrate_refusal.report.obstacles | join('; ') }}.
          The old plugin still advertises the GPUs. Run `gpunode diff` on the host for the details.
