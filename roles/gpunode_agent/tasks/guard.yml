---
- name: Examine the host, unless preflight has
  ansible.builtin.include_role:
    name: gpunode_common
    tasks_from: doctor
  when: __gpunode_common_diagnosis is not defined

- name: Stop where the package's reload of systemd would harm a job
  ansible.builtin.import_role:
    name: gpunode_common
    tasks_from: refuse
  vars:
    __gpunode_common_purpose: have dpkg reload systemd under exposed containers
    __gpunode_common_findings: >-
      {{ __gpunode_common_diagnosis.findings | selectattr('id', '==', 'devices.reload_unsafe') | list }}
