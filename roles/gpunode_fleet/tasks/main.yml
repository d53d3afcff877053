---
# Takes one node through the rollout gpunode_fleet_rollout.
# agent/gpunode/fleet/rollout.py decides what each step does.
- name: Compare the failures of the earlier batches with the failure budget
  ansible.builtin.set_fact:
    __gpunode_fleet_is_stopped: >-
      {{ __gpunode_fleet_failed_hosts | length > gpunode_fleet_failure_budget | int
         or ansible_play_hosts_all[0] in __gpunode_fleet_failed_hosts }}

- name: Change the node, unless the rollout has stopped
  when: not __gpunode_fleet_is_stopped
  block:
    - name: Ask the host for its Node's name
      gpunode_command:
        command: [node, name]
        options: {config: gpunode_agent_config}
        files:
          gpunode_agent_config: "{{ {'node': (gpunode_agent_config | default({})).get('node')} | to_nice_yaml }}"
      register: __gpunode_fleet_node
      when: not gpunode_fleet_node_name

    - name: Lock the node, and record the agent's status
      gpunode_rollout:
        step: begin
        run:
          job: "{{ gpunode_fleet_rollout.name }}"
          node: "{{ gpunode_fleet_node_name or __gpunode_fleet_node.report.name }}"
          kubectl: "{{ gpunode_common_kubectl_program }}"
          kubeconfig: "{{ gpunode_common_kubeconfig_file }}"
          drain_timeout: "{{ gpunode_fleet_drain_timeout }}"
          drain_force: "{{ gpunode_fleet_drain_force }}"
        break_lock: "{{ gpunode_fleet_break_lock }}"
      register: __gpunode_fleet_begin

    - name: Run the rollout's role
      ansible.builtin.include_role:
        name: "{{ gpunode_fleet_rollout.role }}"
        tasks_from: "{{ gpunode_fleet_rollout.tasks | default('main') }}"

    - name: End the rollout's pause of the agent, if it has one
      gpunode_rollout:
        step: resume
        run: "{{ gpunode_fleet_run }}"

    - name: Run the rollout's own checks
      ansible.builtin.include_role:
        name: "{{ gpunode_fleet_rollout.role }}"
        tasks_from: "{{ gpunode_fleet_rollout.checks }}"
      when: gpunode_fleet_rollout.checks is defined and not ansible_check_mode

    - name: Verify the node against its status before the rollout
      gpunode_rollout:
        step: verify
        run: "{{ gpunode_fleet_run }}"
        expected_gpus: "{{ gpunode_driver_expected_gpus | default(1) }}"
        timeout: "{{ gpunode_verify_timeout | default(120) }}"
        check_cluster: "{{ gpunode_verify_cluster | default(true) }}"
      register: __gpunode_fleet_verification

    - name: Create the RuntimeClass and run the test pods
      ansible.builtin.include_role:
        name: gpunode_verify
        tasks_from: "{{ __gpunode_fleet_tasks }}"
      loop: [runtime_class, pods]
      loop_control:
        loop_var: __gpunode_fleet_tasks
      vars:
        gpunode_verify_status: "{{ __gpunode_fleet_verification.status }}"
      when: __gpunode_fleet_verification.status | length > 0

    - name: Uncordon and unlock the node
      gpunode_rollout:
        step: finish
        run: "{{ gpunode_fleet_run }}"
  rescue:
    # outcome.yml fails the host in the last play. Failing it here would end the run with its batch.
    - name: Record why the node failed
      ansible.builtin.set_fact:
        __gpunode_fleet_error: >-
          {{ ansible_failed_result.stderr | default('') or ansible_failed_result.msg | default('unknown') }}

    - name: Unlock the node, and leave its cordon with the reason
      gpunode_rollout:
        step: fail
        run: "{{ gpunode_fleet_run }}"
        reason: "{{ __gpunode_fleet_error }}"
      ignore_errors: true  # noqa: ignore-errors (the cordon has left a reason already)
      when: __gpunode_fleet_begin.run is defined
