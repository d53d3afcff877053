---
# In check mode the agent may not be there to ask.
- name: Verify the node
  when: not ansible_check_mode
  block:
    - name: Wait until kubelet and the Node show what the agent advertises
      ansible.builtin.command:
        argv: [gpunode, status, --json]
      register: __gpunode_verify_query
      changed_when: false
      failed_when: not __gpunode_verify_query.stdout
      until: >-
        __gpunode_verify_resources | sum(attribute='healthy') > 0
        and (__gpunode_verify_cluster_agrees | bool or not gpunode_verify_cluster | bool)
      retries: "{{ [gpunode_verify_timeout | int // 5, 1] | max }}"  # With 0, until is ignored.
      delay: 5
      ignore_errors: true  # The next task says why, in the agent's words.

    - name: Require that they do
      ansible.builtin.assert:
        that: __gpunode_verify_query is succeeded
        fail_msg: |-
          The GPUs have not reached the cluster. {{ __gpunode_verify_query.stderr }}
          {% for each in __gpunode_verify_resources %}
          {{ each.name }}: {{ each.healthy }} healthy here, {{ each.node_allocatable | default(0, true) }} allocatable on the Node.
          {% endfor %}
          {% for problem in __gpunode_verify_status.problems | default([]) %}
          {{ problem.seen }}. {{ problem.fix }}
          {% endfor %}
        quiet: true

    - name: Scrape the metrics
      ansible.builtin.uri:
        url: http://{{ __gpunode_verify_status.metrics.address | regex_replace('^:', 'localhost:') }}/metrics
        use_proxy: false
      when: __gpunode_verify_status.metrics.address is not none

    - name: Report
      ansible.builtin.debug:
        msg: "{{ __gpunode_verify_status.summary }}"
