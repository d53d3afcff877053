---
- name: Require systemd
  ansible.builtin.assert:
    that: ansible_facts.service_mgr == 'systemd'
    fail_msg: >-
      This host's services are run by {{ ansible_facts.service_mgr }}, and the agent is a
      systemd unit. Nothing was changed.
    quiet: true

- name: Examine the host
  ansible.builtin.import_role:
    name: gpunode_common
    tasks_from: doctor

- name: Show what was found, most of which the other roles mend
  ansible.builtin.debug:
    msg: |-
      {% for finding in __gpunode_common_diagnosis.findings %}
      {{ finding.severity }} {{ finding.id }}: {{ finding.seen }}
      {% endfor %}
  when: __gpunode_common_diagnosis.findings | length > 0

- name: Stop where installing would do harm
  ansible.builtin.import_role:
    name: gpunode_common
    tasks_from: refuse
  vars:
    __gpunode_common_purpose: install where that would do harm
    __gpunode_common_findings: >-
      {{ __gpunode_common_diagnosis.findings
         | selectattr('id', 'in', ['config.invalid', 'devices.reload_unsafe',
                                   'kubelet.rival_plugin', 'node.gpu_daemonset'])
         | list }}
