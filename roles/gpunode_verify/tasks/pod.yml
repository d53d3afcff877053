---
- name: Try a pod
  delegate_to: localhost
  become: false
  block:
    - name: Start a pod that asks for {{ __gpunode_verify_resource }}
      ansible.builtin.command:
        argv: "{{ __gpunode_verify_kubectl + ['create', '--filename=-', '--output=name'] }}"
        stdin: "{{ __gpunode_verify_pod | to_json }}"
      register: __gpunode_verify_created
      changed_when: false  # It is deleted again below.

    - name: Wait for it to end
      ansible.builtin.command:
        argv: "{{ __gpunode_verify_kubectl + ['get', __gpunode_verify_created.stdout, '--output=jsonpath={.status}'] }}"
      register: __gpunode_verify_pod_query
      changed_when: false
      until: __gpunode_verify_pod_status.phase | default('') in ['Succeeded', 'Failed']
      retries: "{{ __gpunode_verify_retries }}"
      delay: 5
      ignore_errors: true  # The next task says why.

    - name: Require that it succeeded
      ansible.builtin.assert:
        that: __gpunode_verify_pod_status.phase | default('') == 'Succeeded'
        fail_msg: |-
          The pod for {{ __gpunode_verify_resource }} is {{ __gpunode_verify_pod_status.phase | default('unknown') }}. {{ __gpunode_verify_pod_query.stderr }}
          {% for each in [__gpunode_verify_pod_status] + __gpunode_verify_pod_status.conditions | default([]) if each.message is defined %}
          {{ each.message }}
          {% endfor %}
          {% for container in __gpunode_verify_pod_status.containerStatuses | default([]) %}
          {{ container.state | to_json }}
          {% endfor %}
        quiet: true
  always:
    - name: Delete it
      ansible.builtin.command:
        argv: "{{ __gpunode_verify_kubectl + ['delete', __gpunode_verify_created.stdout, '--wait=false'] }}"
      changed_when: false
      when: __gpunode_verify_created is succeeded
