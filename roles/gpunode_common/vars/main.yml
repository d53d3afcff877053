---
# README.md describes these, which the other roles and the action plugins use.
gpunode_common_payload_file: >-
  {{ gpunode_common_payload | expanduser or __gpunode_common_dist ~ '/gpunode.pyz' }}
gpunode_common_on_controller: ["{{ ansible_playbook_python }}", -I, "{{ gpunode_common_payload_file }}"]
# A command on the controller runs in the playbook's directory, and an action plugin does not.
gpunode_common_kubeconfig_file: "{{ [playbook_dir, gpunode_common_kubeconfig | expandvars | expanduser] | path_join }}"
gpunode_common_kubectl_program: >-
  {{ [playbook_dir, __gpunode_common_kubectl] | path_join
     if '/' in __gpunode_common_kubectl else __gpunode_common_kubectl }}
gpunode_common_cluster_options:
  - --kubectl={{ gpunode_common_kubectl_program }}
  - --kubeconfig={{ gpunode_common_kubeconfig_file }}

__gpunode_common_kubectl: "{{ gpunode_common_kubectl | expandvars | expanduser }}"
__gpunode_common_supported: [Debian 12, Debian 13, Ubuntu 22.04, Ubuntu 24.04]
__gpunode_common_system: >-
  {{ ansible_facts.distribution }}
  {{ ansible_facts.distribution_major_version
     if ansible_facts.distribution == 'Debian' else ansible_facts.distribution_version }}
__gpunode_common_dist: >-
  {{ (role_path | realpath | dirname if role_path is defined else playbook_dir) | dirname }}/dist
