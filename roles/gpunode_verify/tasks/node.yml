---
- name: Wait until kubelet and the Node show what the agent advertises
  ansible.builtin.command:
    argv: [gpunode, status, --json]
  register: __gpunode_verify_query
  changed_when: false
  failed_when: not __gpunode_verify_query.stdout
  check_mode: false
  until: >-
    __gpunode_verify_fit_gpus | length >= __gpunode_verify_expected | int
    and __gpunode_verify_resources | rejectattr('leaving')
        | rejectattr('name', 'in', __gpunode_verify_may_be_empty | default([])) | map(attribute='healthy') is all
    and (__gpunode_verify_cluster_agrees | bool or not gpunode_verify_cluster | bool
         or __gpunode_verify_status.shadow | default(false) and __gpunode_verify_allows_shadow | default(false))
  retries: "{{ 1 if ansible_check_mode else __gpunode_verify_retries }}"
  delay: 5
  ignore_errors: true  # The next task says why, in the agent's words.

- name: Require that they do
  ansible.builtin.assert:
    that: __gpunode_verify_query is succeeded
    fail_msg: |-
      The GPUs ({{ __gpunode_verify_expected }} or more) have not reached the cluster.
      {{ __gpunode_verify_query.stderr if __gpunode_verify_query.stderr or __gpunode_verify_status else 'Is the agent installed?' }}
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
    # If the port is bound to a public address, this request comes from it and may be refused.
    status_code: [200, 403]
  check_mode: false
  # With TLS the agent has loaded its certificate by then, and we may have none to show.
  when: __gpunode_verify_status.metrics.address is not none and not __gpunode_verify_status.metrics.tls | default(false)

- name: Report
  ansible.builtin.debug:
    msg: "{{ __gpunode_verify_status.summary }}"
