---
argument_specs:
  main:
    short_description: Refuse an unsupported host, and run gpunode's commands for the other roles
    options:
      gpunode_common_payload:
        description: The path of gpunode.pyz on the controller. When empty, the one in dist/ is used.
        type: str
        default: ""
      gpunode_common_kubeconfig:
        description: >-
          A kubeconfig on the controller, for rollouts, the DaemonSet check, the cluster's public addresses, test pods and the RuntimeClass.
          When empty, the controller never calls the cluster.
        type: str
        default: ""
      gpunode_common_kubectl:
        description: The kubectl program on the controller.
        type: str
        default: kubectl
