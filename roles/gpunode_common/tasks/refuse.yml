---
- name: Refuse to {{ __gpunode_common_purpose }}
  ansible.builtin.fail:
    msg: |-
      {% for finding in __gpunode_common_obstacles %}
      {{ finding.id }}: {{ finding.seen }}
        why: {{ finding.why }}
        fix: {{ finding.fix }}
      {% endfor %}
      To go on all the same, list the ids in gpunode_preflight_ignore.
  vars:
    __gpunode_common_obstacles: >-
      {{ __gpunode_common_findings
         | rejectattr('id', 'in', gpunode_preflight_ignore | default([])) | list }}
  when: __gpunode_common_obstacles | length > 0
