"""The labels, condition and Events of this host's Kubernetes Node."""
