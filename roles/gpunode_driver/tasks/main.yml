---
# In check mode the agent may not be there to ask.
- name: Check the driver
  when: not ansible_check_mode
  block:
    - name: Wait for the driver's first answer
      ansible.builtin.command:
        argv: [gpunode, status, --json]
      register: __gpunode_driver_query
      changed_when: false
      failed_when: not __gpunode_driver_query.stdout
      until: >-
        __gpunode_driver_query.stdout | length > 0
        and 'starting' not in __gpunode_driver_status.drivers | map(attribute='state')
      retries: "{{ [gpunode_driver_timeout | int // 5, 1] | max }}"  # With 0, until is ignored.
      delay: 5

    - name: Require enough healthy GPUs
      ansible.builtin.assert:
        that: __gpunode_driver_healthy | length >= gpunode_driver_expected_gpus | int
        fail_msg: |-
          {{ __gpunode_driver_healthy | length }} healthy GPUs, and at least {{ gpunode_driver_expected_gpus }} expected.
          {% for problem in __gpunode_driver_status.problems %}
          {{ problem.seen }}. {{ problem.fix }}
          {% endfor %}
        quiet: true

    - name: Require a recent enough driver
      ansible.builtin.assert:
        that: (item.version or '0') is version(gpunode_driver_minimum_version | string, '>=')
        fail_msg: >-
          The {{ item.vendor }} driver is {{ item.version or 'of unknown version' }}, and
          gpunode_driver_minimum_version is {{ gpunode_driver_minimum_version }}.
        quiet: true
      loop: "{{ __gpunode_driver_ready }}"
      loop_control:
        label: "{{ item.vendor }}"
      when: gpunode_driver_minimum_version | string | length > 0
