---
- name: Build the report's tables
  ansible.builtin.command:
    argv: "{{ gpunode_common_on_controller + ['fleet', 'summarise', '-'] }}"
    stdin: "{{ __gpunode_collect_sources | to_json }}"
  register: __gpunode_collect_tables
  changed_when: false

- name: Write the report
  ansible.builtin.template:
    src: report.html.j2
    dest: "{{ __gpunode_collect_directory }}/report.html"
    mode: "0600"
  changed_when: false

- name: Say where the report is
  ansible.builtin.debug:
    msg: "{{ __gpunode_collect_summary.headline }}: {{ __gpunode_collect_directory }}/report.html"
