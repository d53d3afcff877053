---
format: 1
origin: made up, to resemble a server with two A100s that MIG divides unevenly, and a whole one
nvidia:
  driver_version: "550.163.01"
  cuda_version: 12040
  gpus:
    - &a100
      uuid: GPU-617959ce-3f1f-45a8-9e52-71007814e8a2
      pci_address: "0000:07:00.0"
      minor: 0
      numa_node: 0
      name: NVIDIA A100-SXM4-40GB
      pci_device_id: "0x20b0"
      compute_capability: "8.0"
      persistence_mode: true
      memory_total_bytes: 42949672960
      memory_reserved_bytes: 0
      memory_used_bytes: 0
      memory_free_bytes: 42949672960
      temperature_celsius: 34
      power_milliwatts: 52000
      sm_clock_mhz: 210
      uncorrected_ecc_errors: 0
      mig_mode: true
      mig_devices:
        - {uuid: MIG-5bc8fbbc-bde5-4099-8164-d8399f767c45, index: 0, gpu_instance: 2,
           gpu_slices: 3, compute_slices: 3, memory_mib: 20096, multiprocessors: 42, copy_engines: 3, decoders: 2}
        - {uuid: MIG-d76d4330-f144-4bea-b0c1-1fdecb91ce37, index: 1, gpu_instance: 3,
           gpu_slices: 2, compute_slices: 2, memory_mib: 9984, multiprocessors: 28, copy_engines: 2, decoders: 1}
        - {uuid: MIG-87b0b125-ec1d-4da0-a6eb-8c9ebd69fe29, index: 2, gpu_instance: 9,
           gpu_slices: 1, compute_slices: 1, memory_mib: 4864, multiprocessors: 14, copy_engines: 1, decoders: 0}
        - {uuid: MIG-c6a53877-7733-4bdb-9721-0dff076ce2ef, index: 3, gpu_instance: 10,
           gpu_slices: 1, compute_slices: 1, memory_mib: 4864, multiprocessors: 14, copy_engines: 1, decoders: 1,
           jpeg_engines: 1, ofa_engines: 1, suffix: "+me"}
    - <<: *a100
      uuid: GPU-3fd42359-92ed-4f45-9a1a-fe878b33e968
      pci_address: "0000:0f:00.0"
      minor: 1
      numa_node: 0
      mig_mode: true
      mig_devices:
        - {uuid: MIG-0d464138-a623-4255-bfc1-ea36f17fd374, index: 0, gpu_instance: 1,
           gpu_slices: 3, compute_slices: 3, memory_mib: 20096, multiprocessors: 42, copy_engines: 3, decoders: 2}
        - {uuid: MIG-5f2dd97f-1cfb-40f6-a827-688de6a16a3b, index: 1, gpu_instance: 2,
           gpu_slices: 3, compute_slices: 3, memory_mib: 20096, multiprocessors: 42, copy_engines: 3, decoders: 2}
    - <<: *a100
      uuid: GPU-687c966c-377b-4aa2-bb2e-db20035b7399
      pci_address: "0000:87:00.0"
      minor: 2
      numa_node: 1
      mig_mode: false
      mig_devices: []
      gpu_utilization_percent: 0
      memory_utilization_percent: 0
