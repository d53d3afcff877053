---
argument_specs:
  main:
    short_description: Check that kubelet, the Node and the metrics show the GPUs, changing nothing
    options:
      gpunode_verify_cluster:
        description: Check kubelet and the Node. Turn it off for hosts that have not joined yet.
        type: bool
        default: true
      gpunode_verify_timeout:
        description: Seconds to wait for kubelet and the Node.
        type: int
        default: 120
