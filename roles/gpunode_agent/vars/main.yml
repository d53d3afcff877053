---
__gpunode_agent_config_file: /etc/gpunode/config.yaml
__gpunode_agent_networks_file: "{{ __gpunode_agent_config_file | dirname }}/cluster-networks"
__gpunode_agent_list_networks: "{{ gpunode_common_on_controller + ['fleet', 'networks'] + gpunode_common_cluster_options }}"
__gpunode_agent_pattern: "{{ gpunode_agent_package or role_path | realpath ~ '/../../dist/gpunode_*_all.deb' }}"
__gpunode_agent_packages: "{{ query('ansible.builtin.fileglob', __gpunode_agent_pattern) }}"
__gpunode_agent_file_name: "{{ __gpunode_agent_packages[0] | basename }}"
__gpunode_agent_version: "{{ __gpunode_agent_file_name.split('_')[1] }}"
__gpunode_agent_is_installed: "{{ __gpunode_agent_dpkg.stdout.startswith('installed ') }}"
__gpunode_agent_apt: [apt-get, --yes, --option=DPkg::Lock::Timeout=300]
__gpunode_agent_apt_environment:
  DEBIAN_FRONTEND: noninteractive
  # On Ubuntu, apt would otherwise restart any service that uses an outdated library.
  NEEDRESTART_SUSPEND: "1"
  GPUNODE_ALLOW_RELOAD: "{{ ('devices.reload_unsafe' in gpunode_preflight_ignore | default([])) | int }}"
