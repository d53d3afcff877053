---
- name: Find what the migration switched off
  gpunode_rollout:
    step: switch_on
    run: "{{ gpunode_fleet_run }}"
    preview: true
  register: __gpunode_migrate_stack

- name: Require a plugin to go back to
  ansible.builtin.assert:
    that: __gpunode_migrate_stack.has_changes or gpunode_fleet_run.status.shadow | default(false)
    fail_msg: >-
      This node was not migrated by migrate.yml, so no other plugin would advertise its GPUs.
      To remove gpunode, use reset.yml.
    quiet: true

- name: Go back to the old plugin
  when: not ansible_check_mode
  block:
    - name: Cordon the node, which will have no plugin for a moment
      gpunode_rollout:
        step: prepare
        run: "{{ gpunode_fleet_run }}"

    # The agent stays installed, because the pods that it has admitted restart with its paths.
    - name: Put the agent in shadow mode
      ansible.builtin.include_role:
        name: gpunode_agent
        tasks_from: configure
      vars:
        gpunode_agent_shadow: true

    - name: Remove gpunode's labels and conditions from the Node
      gpunode_command:
        command: [node, reset]
        mode: change

    - name: Switch the old stack on
      gpunode_rollout:
        step: switch_on
        run: "{{ gpunode_fleet_run }}"

    - name: Wait until kubelet has the old plugin's GPUs
      ansible.builtin.command:
        argv: [gpunode, diff, --json]
      register: __gpunode_migrate_diff
      changed_when: false
      failed_when: not (__gpunode_migrate_diff.stdout | default('{}', true) | from_json).get('advertised')
      until: __gpunode_migrate_diff is succeeded
      retries: "{{ [gpunode_migrate_timeout | int // 5, 1] | max }}"
      delay: 5
      ignore_errors: true  # The next task says why it failed.

    - name: Require that the old plugin advertises the GPUs
      ansible.builtin.assert:
        that: __gpunode_migrate_diff is succeeded
        fail_msg: The old plugin has not advertised the GPUs. Check its pod, or run migrate.yml again. {{ __gpunode_migrate_diff.stderr }}
        quiet: true
