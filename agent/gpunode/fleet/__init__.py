"""The logic of the playbooks: rollouts, the migration of a node, and the fleet report."""
