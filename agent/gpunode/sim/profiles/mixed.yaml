---
format: 1
origin: made up, to resemble a server with two V100s and two T4s
nvidia:
  driver_version: "550.163.01"
  cuda_version: 12040
  gpus:
    - &v100
      uuid: GPU-2a9eba0c-df56-4d80-aa75-9159fb7ff337
      pci_address: "0000:3b:00.0"
      minor: 0
      numa_node: 0
      name: Tesla V100-PCIE-32GB
      pci_device_id: "0x1db6"
      compute_capability: "7.0"
      persistence_mode: true
      memory_total_bytes: 34359738368
      memory_reserved_bytes: 0
      memory_used_bytes: 0
      memory_free_bytes: 34359738368
      temperature_celsius: 34
      power_milliwatts: 52000
      sm_clock_mhz: 210
      uncorrected_ecc_errors: 0
      gpu_utilization_percent: 0
      memory_utilization_percent: 0
    - &t4
      uuid: GPU-32ea6928-f623-4bf2-904b-74ba4a0fe75d
      pci_address: "0000:5e:00.0"
      minor: 1
      numa_node: 0
      name: Tesla T4
      pci_device_id: "0x1eb8"
      compute_capability: "7.5"
      persistence_mode: true
      memory_total_bytes: 16106127360
      memory_reserved_bytes: 0
      memory_used_bytes: 0
      memory_free_bytes: 16106127360
      temperature_celsius: 34
      power_milliwatts: 52000
      sm_clock_mhz: 210
      uncorrected_ecc_errors: 0
      gpu_utilization_percent: 0
      memory_utilization_percent: 0
    - <<: *v100
      uuid: GPU-a02fdaa1-ad86-4c44-a049-548e8a0a8c96
      pci_address: "0000:86:00.0"
      minor: 2
      numa_node: 1
    - <<: *t4
      uuid: GPU-f7f35634-f0e3-4d97-ae81-d66d346c6e2b
      pci_address: "0000:af:00.0"
      minor: 3
      numa_node: 1
