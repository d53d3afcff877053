---
argument_specs:
  main:
    short_description: Install, configure and start the agent
    options:
      gpunode_agent_package:
        description: The path of gpunode_<version>_all.deb on the controller. When empty, the one in dist/ is used.
        type: str
        default: ""
      gpunode_agent_offline_archive:
        description: The offline bundle from `make bundle`, on the controller. With it, apt needs no repository.
        type: str
        default: ""
      gpunode_agent_config:
        description: The content of /etc/gpunode/config.yaml, which this role owns, in gpunode's format or NVIDIA's.
        type: dict
        default: {}
      gpunode_agent_reset_node:
        description: >-
          Whether reset.yml removes gpunode's labels and conditions from the Node.
          Turn it off if the cluster is gone.
        type: bool
        default: true
