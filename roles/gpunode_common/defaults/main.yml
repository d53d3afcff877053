---
# Described in meta/argument_specs.yml.
gpunode_common_payload: ""
gpunode_common_kubeconfig: ""
gpunode_common_kubectl: kubectl
