---
# Lets a Prometheus in the cluster scrape this host even where the cluster's addresses are public.
# If the cluster cannot be asked, the file from an earlier run stays as it is.
- name: Find the cluster's public addresses  # noqa: run-once (the next task covers other clusters)
  ansible.builtin.command:
    argv: "{{ __gpunode_agent_list_networks }}"
    expand_argument_vars: false
  register: __gpunode_agent_first_cluster
  changed_when: false
  failed_when: false
  check_mode: false
  delegate_to: localhost
  become: false
  run_once: true
  when: gpunode_common_kubeconfig | length > 0

- name: Find the addresses again for a host that has another kubeconfig
  ansible.builtin.command:
    argv: "{{ __gpunode_agent_list_networks }}"
    expand_argument_vars: false
  register: __gpunode_agent_own_cluster
  changed_when: false
  failed_when: false
  check_mode: false
  delegate_to: localhost
  become: false
  when:
    - gpunode_common_kubeconfig | length > 0
    - __gpunode_agent_first_cluster.cmd | default([]) != __gpunode_agent_list_networks

- name: Update the host's list of the cluster's addresses
  vars:
    __gpunode_agent_listing: >-
      {{ {} if not gpunode_common_kubeconfig
         else __gpunode_agent_first_cluster if __gpunode_agent_own_cluster is skipped
         else __gpunode_agent_own_cluster }}
    __gpunode_agent_cluster: "{{ __gpunode_agent_listing.stdout | default('{}', true) | from_json }}"
  block:
    - name: Say that the cluster's addresses are not known
      ansible.builtin.debug:
        msg: >-
          {{ __gpunode_agent_listing.stderr | default('gpunode_common_kubeconfig is not set.') }}
          The cluster's addresses were not looked up. If its nodes or pods have public ones, a
          Prometheus there may need metrics.allow.
      when: not __gpunode_agent_cluster

    - name: Show the warnings about pod addresses
      ansible.builtin.debug:
        msg: "{{ __gpunode_agent_cluster.warnings }}"
      when: __gpunode_agent_cluster.warnings | default([]) | length > 0

    - name: Allow the cluster's public addresses to scrape
      when: __gpunode_agent_cluster.networks | default([]) | length > 0
      block:
        - name: Create /etc/gpunode
          ansible.builtin.file:
            path: "{{ __gpunode_agent_networks_file | dirname }}"
            state: directory
            mode: "0755"

        - name: Write the list of addresses
          ansible.builtin.copy:
            content: |
              # The cluster's public addresses, which are added to metrics.allow. The playbooks overwrite this file.
              {% for network in __gpunode_agent_cluster.networks %}
              {{ network }}
              {% endfor %}
            dest: "{{ __gpunode_agent_networks_file }}"
            mode: "0644"
          register: __gpunode_agent_networks_written

    - name: Remove the list if the cluster has no public address
      ansible.builtin.file:
        path: "{{ __gpunode_agent_networks_file }}"
        state: absent
      when: __gpunode_agent_cluster.networks | default(none) == []
