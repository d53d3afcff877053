---
format: 1
origin: made up, to resemble a server with two A100s that MIG divides in halves
nvidia:
  driver_version: "550.163.01"
  cuda_version: 12040
  gpus:
    - &a100
      uuid: GPU-015c33b2-df14-41aa-b8eb-18b900745130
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
        - {uuid: MIG-de11cc9d-ea95-4c21-ae9c-82b1478c281d, index: 0, gpu_instance: 1,
           gpu_slices: 3, compute_slices: 3, memory_mib: 20096, multiprocessors: 42, copy_engines: 3, decoders: 2}
        - {uuid: MIG-c30d8b76-28db-425e-a3b2-29f1c4069545, index: 1, gpu_instance: 2,
           gpu_slices: 3, compute_slices: 3, memory_mib: 20096, multiprocessors: 42, copy_engines: 3, decoders: 2}
    - <<: *a100
      uuid: GPU-f5cae3bf-3729-4619-860a-3cab359eeefb
      pci_address: "0000:0f:00.0"
      minor: 1
      numa_node: 0
      mig_mode: true
      mig_devices:
        - {uuid: MIG-9e30691c-2386-42ea-926a-1e48cc11d357, index: 0, gpu_instance: 1,
           gpu_slices: 3, compute_slices: 3, memory_mib: 20096, multiprocessors: 42, copy_engines: 3, decoders: 2}
        - {uuid: MIG-21da8978-206f-4c66-b1e0-c07e9e115e4b, index: 1, gpu_instance: 2,
           gpu_slices: 3, compute_slices: 3, memory_mib: 20096, multiprocessors: 42, copy_engines: 3, decoders: 2}
