"""Hands GPUs to containers with no help from a vendor's runtime: directly, or through CDI."""
