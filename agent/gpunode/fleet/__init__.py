"""The logic of the playbooks: rollouts, the migration of a node, and the fleet report.

`rollout` takes one node through the steps, with `baseline` and `verification` to check the result.
`stack` finds the GPU pods that a migration replaces, and `operands` and `exemptions` take them off
a node. `networks` finds the addresses that may scrape the metrics, and `summary` builds the report.
"""
