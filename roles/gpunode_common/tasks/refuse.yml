---
# Fails the host if any of gpunode_common_findings is not ignored.
- name: Refuse to {{ gpunode_common_refused_action }}
  ansible.builtin.fail:
    msg: |-
      {% for finding in __gpunode_common_obstacles %}
      {{ finding.id }}: {{ finding.seen }}
        why: {{ finding.why }}
        fix: {{ finding.fix }}
      {% endfor %}
      {% if __gpunode_common_obstacles | selectattr('id', '==', 'driver.module_missing') | list %}
      To have site.yml install the driver, set gpunode_driver_mode to manage.
      {% endif %}
      To continue anyway, list the ids in gpunode_preflight_ignore.
  vars:
    __gpunode_common_obstacles: >-
      {{ gpunode_common_findings
         | rejectattr('id', 'in', gpunode_preflight_ignore | default([])) | list }}
  when: __gpunode_common_obstacles | length > 0
