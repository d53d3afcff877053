---
- name: Work out what would change
  ansible.builtin.command:
    argv: "{{ ['gpunode', 'diff'] + ['--metrics'] | product(__gpunode_migrate_exporters) | flatten }}"
  register: __gpunode_migrate_diff
  changed_when: false
  failed_when: not __gpunode_migrate_diff.stdout
  check_mode: false

- name: Show it
  ansible.builtin.debug:
    msg: "{{ __gpunode_migrate_diff.stdout }}"

- name: Stop where a job would not survive
  ansible.builtin.fail:
    msg: >-
      {{ __gpunode_migrate_diff.stdout_lines | select('match', 'In the way') | join('. ') }}.
      The old plugin still serves. See docs/guides/migrate.md.
  when: __gpunode_migrate_diff.rc == 2 and not ansible_check_mode
