---
- name: List the hosts that were skipped
  ansible.builtin.debug:
    msg: This host was not changed, because the rollout stopped at its failure budget.
  when: __gpunode_fleet_is_stopped

- name: List the hosts that failed
  ansible.builtin.fail:
    msg: "{{ __gpunode_fleet_error }}"
  when: __gpunode_fleet_error is defined
