---
argument_specs:
  main:
    short_description: Check the GPU driver through the agent, changing nothing
    options:
      gpunode_driver_minimum_version:
        description: Fail below this driver version, such as "550.90". When empty, any will do.
        type: str
        default: ""
      gpunode_driver_expected_gpus:
        description: Fail with fewer healthy GPUs than this.
        type: int
        default: 1
      gpunode_driver_timeout:
        description: Seconds to wait for the driver's first answer.
        type: int
        default: 150
