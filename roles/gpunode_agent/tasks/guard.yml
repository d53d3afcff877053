---
- name: Run the doctor, unless preflight has
  ansible.builtin.include_role:
    name: gpunode_common
    tasks_from: doctor
  when: gpunode_common_diagnosis is not defined

- name: Stop if the package's reload of systemd would harm a job
  ansible.builtin.import_role:
    name: gpunode_common
    tasks_from: refuse
  vars:
    gpunode_common_refused_action: reload systemd if containers would lose their GPUs
    gpunode_common_findings: >-
      {{ gpunode_common_diagnosis.findings | selectattr('id', '==', 'devices.reload_unsafe') | list }}
