---
argument_specs:
  main:
    short_description: Check that kubelet, the Node and the metrics show what the agent advertises
    options:
      gpunode_verify_cluster:
        description: Check kubelet and the Node. Turn it off for hosts that have not joined yet.
        type: bool
        default: true
      gpunode_verify_timeout:
        description: Seconds to wait for kubelet and the Node, and again for each test pod.
        type: int
        default: 120
      gpunode_verify_runtime_class:
        description: >-
          Create the RuntimeClass for this handler, such as nvidia, and run the test pods with it.
          Needs gpunode_common_kubeconfig.
        type: str
        default: ""
      gpunode_verify_pod_image:
        description: >-
          Run a test pod from this image for each resource, which takes one free GPU.
          Needs gpunode_common_kubeconfig.
        type: str
        default: ""
      gpunode_verify_pod_command:
        description: What the test pod runs. It must exit with 0.
        type: list
        elements: str
        default: [nvidia-smi, -L]
      gpunode_verify_pod_by_vendor:
        description: For each vendor, an `image` or a `command` that replaces the test pod's for that vendor's resources.
        type: dict
        default:
          amd: {command: [test, -c, /dev/kfd]}
      gpunode_verify_pod_namespace:
        description: The namespace of the test pod.
        type: str
        default: default
      gpunode_verify_pod_spec:
        description: Further fields for the test pod's spec, such as imagePullSecrets.
        type: dict
        default: {}
