---
- name: Configure the container runtime
  ansible.builtin.import_role:
    name: gpunode_common
    tasks_from: change
  vars:
    __gpunode_common_purpose: configure the container runtime
    __gpunode_common_arguments: >-
      {{ ['runtime', 'configure']
         + ([] if gpunode_runtime_restart | bool else ['--no-restart'])
         + (['--set-default'] if gpunode_runtime_set_default | bool else [])
         + (['--agent-config', 'gpunode_agent_config'] if gpunode_agent_config is defined else [])
         + (['--config', gpunode_runtime_config] if gpunode_runtime_config else [])
         + (['--service', gpunode_runtime_service] if gpunode_runtime_service else [])
         + (['--socket', gpunode_runtime_socket] if gpunode_runtime_socket else []) }}
    __gpunode_common_files:
      gpunode_agent_config: "{{ gpunode_agent_config | default({}) | to_nice_yaml | b64encode }}"
