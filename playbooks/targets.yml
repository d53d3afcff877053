---
- name: Write the hosts as targets for Prometheus's file discovery
  hosts: gpu_nodes
  gather_facts: false
  tasks:
    # The filter comes through the symlink filter_plugins, since a checkout has no collection name.
    - name: Write the file, without connecting to any host  # noqa: run-once (one file for the fleet)
      ansible.builtin.copy:
        content: "{{ ansible_play_hosts_all | gpunode_prometheus_targets(hostvars) | to_nice_json(indent=2) }}\n"
        dest: "{{ gpunode_targets_file | default(lookup('ansible.builtin.env', 'PWD') ~ '/gpunode-targets.json') }}"
        mode: "0644"
      run_once: true
      delegate_to: localhost
      become: false
