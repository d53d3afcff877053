---
- name: Run a test pod
  delegate_to: localhost
  become: false
  block:
    - name: Start a pod that asks for {{ __gpunode_verify_resource.name }}
      ansible.builtin.command:
        argv: "{{ __gpunode_verify_pod_kubectl + ['create', '--filename=-', '--output=name'] }}"
        stdin: "{{ __gpunode_verify_pod | to_json }}"
      register: __gpunode_verify_created
      changed_when: false  # The pod is deleted again below.

    - name: Wait for the pod to end
      ansible.builtin.command:
        argv: "{{ __gpunode_verify_pod_kubectl + ['get', __gpunode_verify_created.stdout, '--output=jsonpath={.status}'] }}"
      register: __gpunode_verify_pod_query
      changed_when: false
      until: __gpunode_verify_pod_status.phase | default('') in ['Succeeded', 'Failed']
      retries: "{{ __gpunode_verify_retries }}"
      delay: 5
      ignore_errors: true  # The next task says why it failed.

    - name: Require that the pod succeeded
      ansible.builtin.assert:
        that: __gpunode_verify_pod_status.phase | default('') == 'Succeeded'
        fail_msg: |-
          The pod for {{ __gpunode_verify_resource.name }} is {{ __gpunode_verify_pod_status.phase | default('unknown') }}.
          {{ __gpunode_verify_pod_query.stderr }}
          {% for state in [__gpunode_verify_pod_status] + __gpunode_verify_pod_status.conditions | default([]) if state.message is defined %}
          {{ state.message }}
          {% endfor %}
          {% for container in __gpunode_verify_pod_status.containerStatuses | default([]) %}
          {{ container.state | to_json }}
          {% endfor %}
        quiet: true
  always:
    - name: Delete the pod
      ansible.builtin.command:
        argv: "{{ __gpunode_verify_pod_kubectl + ['delete', __gpunode_verify_created.stdout, '--wait=false'] }}"
      changed_when: false
      when: __gpunode_verify_created is succeeded
