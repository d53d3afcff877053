---
- name: Find the old GPU stack, and refuse one that jobs cannot outlive
  gpunode_rollout:
    step: switch_off
    run: "{{ gpunode_fleet_run }}"
    timeout: "{{ gpunode_migrate_timeout }}"
    preview: true
  register: __gpunode_migrate_stack

- name: Run the agent in shadow mode beside the old plugin
  ansible.builtin.include_tasks: shadow.yml
  when: __gpunode_migrate_is_new | bool

- name: Replace the old plugin
  when: not gpunode_migrate_shadow_only | bool
  block:
    - name: Cordon the node, which will have no plugin for a moment
      gpunode_rollout:
        step: prepare
        run: "{{ gpunode_fleet_run }}"
      when: __gpunode_migrate_stack.has_changes or not __gpunode_migrate_was_advertising | bool

    - name: Compare again, in case a pod came before the cordon
      ansible.builtin.include_tasks: diff.yml
      when: __gpunode_migrate_is_new | bool and not ansible_check_mode

    - name: Switch the old stack off, and wait until its pods have gone
      gpunode_rollout:
        step: switch_off
        run: "{{ gpunode_fleet_run }}"
        timeout: "{{ gpunode_migrate_timeout }}"
      when: not ansible_check_mode

    - name: Take the agent out of shadow mode
      ansible.builtin.include_role:
        name: gpunode_agent
        tasks_from: configure
      when: not ansible_check_mode
