---
- name: Require systemd
  ansible.builtin.assert:
    that: ansible_facts.service_mgr == 'systemd'
    fail_msg: >-
      This host's services are run by {{ ansible_facts.service_mgr }}, and the agent is a
      systemd unit. Nothing was changed.
    quiet: true

- name: Run the doctor
  ansible.builtin.import_role:
    name: gpunode_common
    tasks_from: doctor

- name: Show the findings, most of which the other roles fix
  ansible.builtin.debug:
    msg: |-
      {% for finding in gpunode_common_diagnosis.findings %}
      {{ finding.severity }} {{ finding.id }}: {{ finding.seen }}
      {% endfor %}
  when: gpunode_common_diagnosis.findings | length > 0

- name: Stop if installing would do harm
  ansible.builtin.import_role:
    name: gpunode_common
    tasks_from: refuse
  vars:
    gpunode_common_refused_action: install if that would do harm
    gpunode_common_findings: >-
      {{ gpunode_common_diagnosis.findings
         | selectattr('id', 'in', ['config.invalid', 'devices.reload_unsafe',
                                   'kubelet.rival_plugin', 'node.gpu_daemonset'])
         | list }}
