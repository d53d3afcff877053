---
- name: Configure the container runtime
  gpunode_command:
    command: [runtime, configure]
    mode: change
    options:
      no-restart: "{{ not gpunode_runtime_restart | bool }}"
      set-default: "{{ gpunode_runtime_set_default | bool }}"
      agent-config: "{{ 'gpunode_agent_config' if gpunode_agent_config is defined else '' }}"
      config: "{{ gpunode_runtime_config }}"
      service: "{{ gpunode_runtime_service }}"
      socket: "{{ gpunode_runtime_socket }}"
    files:
      gpunode_agent_config: "{{ gpunode_agent_config | default({}) | to_nice_yaml }}"
