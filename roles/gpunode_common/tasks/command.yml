---
# Runs `gpunode __gpunode_common_arguments --json` and sets __gpunode_common_report.
# __gpunode_common_files has, in base64 and by name, any files that the arguments name.
- name: "{{ __gpunode_common_title }}"  # noqa: name[template] (the caller's title is the name)
  ansible.builtin.script:
    cmd: "{{ __gpunode_common_payload | quote }} --request {{ __gpunode_common_request | to_json | b64encode }}"
    executable: /usr/bin/python3 -I
  vars:
    __gpunode_common_request:
      arguments: "{{ __gpunode_common_arguments + __gpunode_common_more | default([]) + ['--json'] }}"
      files: "{{ __gpunode_common_files | default({}) }}"
  register: __gpunode_common_run
  changed_when: __gpunode_common_is_change | default(false)
  check_mode: false

- name: Take its answer
  ansible.builtin.set_fact:
    __gpunode_common_report: "{{ __gpunode_common_reply.report }}"

- name: Stop at its error
  ansible.builtin.fail:
    msg: "{{ __gpunode_common_reply.error }}"
  when: not __gpunode_common_report
