---
- name: Check the hosts and change nothing
  hosts: gpu_nodes
  become: true
  gather_facts: false
  tasks:
    - name: Check each host
      block:
        - name: Connect to the host
          ansible.builtin.raw: "true"
          register: __gpunode_connection
          changed_when: false
          check_mode: false
          ignore_unreachable: true

        - name: Run the doctor
          when: __gpunode_connection is not unreachable
          block:
            - name: Identify the host
              ansible.builtin.import_role:
                name: gpunode_common

            - name: Get the doctor's report
              ansible.builtin.import_role:
                name: gpunode_common
                tasks_from: doctor

        - name: Record the report, or why there is none, as the host's row
          ansible.builtin.set_fact:
            __gpunode_row: >-
              {{ {'state': 'unreachable', 'error': __gpunode_connection.msg}
                 if __gpunode_connection is unreachable else gpunode_common_diagnosis }}
      rescue:
        - name: Record the error as the host's row
          ansible.builtin.set_fact:
            __gpunode_row: {state: unchecked, error: "{{ ansible_failed_result.msg }}"}

    - name: Compare the hosts  # noqa: run-once (one table for the fleet)
      run_once: true
      delegate_to: localhost
      become: false
      check_mode: false
      vars:
        __gpunode_lost_row: {state: unreachable, error: the connection was lost}
        __gpunode_rows: >-
          {{ ansible_play_hosts_all | map('extract', hostvars)
             | map(attribute='__gpunode_row', default=__gpunode_lost_row) | list }}
      block:
        - name: Group the hosts that are alike, as a table and as JSON
          ansible.builtin.command:
            argv: "{{ gpunode_common_on_controller + ['compare', '-'] + item }}"
            stdin: "{{ dict(ansible_play_hosts_all | zip(__gpunode_rows)) | to_json }}"
          loop: [[], [--json]]
          register: __gpunode_comparison
          changed_when: false
          failed_when: not __gpunode_comparison.stdout

        - name: Save the JSON
          ansible.builtin.copy:
            content: "{{ __gpunode_comparison.results[1].stdout | from_json | to_nice_json }}\n"
            dest: "{{ gpunode_check_json }}"
            mode: "0644"
          changed_when: false  # No host has changed.
          when: gpunode_check_json is defined

        - name: Show the table
          ansible.builtin.debug:
            msg: "{{ __gpunode_comparison.results[0].stdout }}"
