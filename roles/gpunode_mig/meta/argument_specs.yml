---
argument_specs:
  main:
    short_description: Partition the GPUs by a MIG layout in mig-parted's format
    options:
      gpunode_mig_file:
        description: The path of mig-parted's file, or of gpu-operator's ConfigMap of it, on the controller.
        type: str
        default: ""
      gpunode_mig_layout:
        description: The name of this host's layout. It may be empty if the file has only one layout.
        type: str
        default: ""
