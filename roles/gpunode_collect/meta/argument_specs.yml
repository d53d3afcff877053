---
argument_specs:
  main:
    short_description: Collect each host's support bundle, and write one report of the fleet
    options:
      gpunode_collect_directory:
        description: Where the support bundles and report.html go, on the controller.
        type: str
        default: "gpunode-fleet"
      gpunode_collect_timeout:
        description: Seconds after which a host gives up on each part of its support bundle.
        type: int
        default: 60
