"""Building blocks that know nothing of GPUs or Kubernetes."""
