---
- name: Examine the host, unless preflight just has
  ansible.builtin.include_role:
    name: gpunode_common
    tasks_from: doctor
  when: __gpunode_common_diagnosis is not defined or gpunode_driver_mode == 'manage'

# A check that a busy host did not run is no evidence against the driver. The agent reports a
# driver that does not work, and gpunode_verify asks it.
- name: Stop where the driver does not work
  ansible.builtin.import_role:
    name: gpunode_common
    tasks_from: refuse
  vars:
    __gpunode_common_purpose: go on without a working driver
    __gpunode_common_findings: >-
      {{ __gpunode_common_diagnosis.findings
         | selectattr('link', 'in', __gpunode_driver_links)
         | selectattr('severity', 'in', ['fault', 'unchecked'])
         | rejectattr('id', 'in', __gpunode_driver_mended_later + ['doctor.host_busy']) | list
         + __gpunode_common_diagnosis.findings
         | selectattr('link', 'in', ['reboot'] if gpunode_driver_mode == 'manage' else [])
         | rejectattr('severity', '==', 'note')
         | rejectattr('id', '==', 'doctor.host_busy') | list }}
