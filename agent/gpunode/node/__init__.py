"""The labels on this host's Kubernetes Node."""
