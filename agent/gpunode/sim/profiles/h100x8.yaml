---
format: 1
origin: made up, to resemble a two-socket server with eight H100 SXM GPUs
nvidia:
  driver_version: "550.163.01"
  cuda_version: 12040
  gpus:
    # The minor numbers differ from the indexes, as they do on many real hosts.
    - &h100
      uuid: GPU-6513270e-269e-4d37-b2a7-4de452e6b438
      pci_address: "0000:18:00.0"
      serial: "0000000000100"
      minor: 2
      numa_node: 0
      temperature_celsius: 31
      power_milliwatts: 73332
      name: NVIDIA H100 80GB HBM3
      compute_capability: "9.0"
      mig_mode: false
      pci_device_id: "0x2330"
      pci_class: "0x030200"
      sriov_capable: true
      persistence_mode: true
      fabric_state: 3
      fabric_status: 0
      memory_total_bytes: 85520809984
      memory_reserved_bytes: 577765376
      memory_used_bytes: 1048576
      memory_free_bytes: 84941996032
      gpu_utilization_percent: 0
      memory_utilization_percent: 0
      sm_clock_mhz: 345
      memory_clock_mhz: 2619
      clock_event_reasons: 1
      uncorrected_ecc_errors: 0
      remap_pending: false
      remap_failed: false
      sram_threshold_exceeded: false
      nvlinks_up: 18
      nvlink_count: 18
      pcie_width: 16
      pcie_max_width: 16
      pcie_slot_width: 16
      pcie_generation: 5
      meters: {memory_celsius: 38, energy_millijoules: 86400000000, power_limit_milliwatts: 700000,
               performance_state: 0, encoder_percent: 0, decoder_percent: 0, pcie_replays: 0,
               ecc_single_volatile: 0, ecc_double_volatile: 0, ecc_single_aggregate: 3, ecc_double_aggregate: 0,
               rows_remapped_corrected: 0, rows_remapped_uncorrected: 0, power_violation_ns: 0,
               thermal_violation_ns: 0, nvlink_kib_per_second: 0, gpm_graphics_percent: 0, gpm_sm_percent: 0,
               gpm_occupancy_percent: 0, gpm_tensor_percent: 0, gpm_dram_percent: 0, gpm_pcie_tx_mib: 0.5,
               gpm_pcie_rx_mib: 0.25}
      texts: {brand: NVIDIA, vbios_version: 96.00.74.00.01, nvml_version: 12.550.163.01}
    - <<: *h100
      uuid: GPU-892f902b-d23f-4824-928b-2f330c5c7fd0
      pci_address: "0000:2a:00.0"
      serial: "0000000000101"
      minor: 3
      numa_node: 0
      temperature_celsius: 29
      power_milliwatts: 68771
    - <<: *h100
      uuid: GPU-e8e25d94-0ed9-4475-9531-985d5d9dc9f8
      pci_address: "0000:3a:00.0"
      serial: "0000000000102"
      minor: 0
      numa_node: 0
      temperature_celsius: 33
      power_milliwatts: 72156
    - <<: *h100
      uuid: GPU-6f03675a-1600-435a-8999-50d836f675cc
      pci_address: "0000:5d:00.0"
      serial: "0000000000103"
      minor: 1
      numa_node: 0
      temperature_celsius: 30
      power_milliwatts: 71425
    - <<: *h100
      uuid: GPU-8d116ece-1738-47d9-bd9c-172411e20b8f
      pci_address: "0000:9a:00.0"
      serial: "0000000000104"
      minor: 6
      numa_node: 1
      temperature_celsius: 32
      power_milliwatts: 71477
    - <<: *h100
      uuid: GPU-1fb17c23-90c1-42cf-93ac-94af0f21ddb6
      pci_address: "0000:ab:00.0"
      serial: "0000000000105"
      minor: 7
      numa_node: 1
      temperature_celsius: 28
      power_milliwatts: 69828
    - <<: *h100
      uuid: GPU-f29d0da9-953f-48f1-a09f-76b5a170b338
      pci_address: "0000:ba:00.0"
      serial: "0000000000106"
      minor: 4
      numa_node: 1
      temperature_celsius: 34
      power_milliwatts: 68506
    - <<: *h100
      uuid: GPU-0cb1e29c-658c-4a14-95e6-0af593bd04cf
      pci_address: "0000:db:00.0"
      serial: "0000000000107"
      minor: 5
      numa_node: 1
      temperature_celsius: 30
      power_milliwatts: 69811
