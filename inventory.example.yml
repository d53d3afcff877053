---
# Copy this file to inventory.yml, list your hosts, and run: make deploy INVENTORY=inventory.yml
gpu_nodes:
  hosts:
    gpu-1.example.org:
    gpu-2.example.org:
  vars:
    ansible_user: ubuntu  # Any user who may use sudo.
    # The variables below are optional. docs/reference/role-variables.md lists all of them.
    # gpunode_driver_expected_gpus: 8  # A host with fewer working GPUs fails.
    # A file on the machine that runs Ansible. Migrations, upgrades and MIG changes need it.
    gpunode_common_kubeconfig: ~/.kube/config
    # The content of /etc/gpunode/config.yaml. docs/reference/configuration.md lists its keys.
    gpunode_agent_config:
      metrics:
        listen: ":9400"
