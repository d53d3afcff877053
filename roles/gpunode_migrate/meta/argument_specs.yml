---
argument_specs:
  main:
    short_description: Migrate a node from another device plugin, or roll it back
    options:
      gpunode_migrate_shadow_only:
        description: Stop after the diff, with the agent in shadow mode and the old plugin still advertising the GPUs.
        type: bool
        default: false
      gpunode_migrate_timeout:
        description: Seconds to wait for the old stack's pods to go, or to come back.
        type: int
        default: 600
