---
# As command.yml, for a command that changes the host: plan, announce, and only then act.
- name: Plan
  ansible.builtin.import_tasks: command.yml
  vars:
    __gpunode_common_title: Plan to {{ __gpunode_common_purpose }}
    __gpunode_common_more: [--dry-run]

- name: Announce the changes  # noqa: no-handler (it must come before them)
  ansible.builtin.debug:
    msg: |-
      {% for file in __gpunode_common_report.files %}
      {{ file.diff if ansible_diff_mode else __gpunode_common_verb ~ ' change ' ~ file.path }}
      {% endfor %}
      {% for action in __gpunode_common_report.actions %}
      {{ __gpunode_common_verb }} {{ action }}
      {% endfor %}
  vars:
    __gpunode_common_verb: "{{ 'Would' if ansible_check_mode else 'About to' }}"
  changed_when: ansible_check_mode
  when: __gpunode_common_report.changed

- name: Act
  ansible.builtin.include_tasks: command.yml
  vars:
    __gpunode_common_title: Now {{ __gpunode_common_purpose }}
    __gpunode_common_is_change: true
  when: __gpunode_common_report.changed and not ansible_check_mode

- name: Pass on its notes and warnings
  ansible.builtin.debug:
    msg: "{{ __gpunode_common_report.warnings + __gpunode_common_report.notes }}"
  when: (__gpunode_common_report.warnings + __gpunode_common_report.notes) | length > 0
