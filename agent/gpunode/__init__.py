"""Device plugin, node labels and metrics for GPU hosts, served from outside containers."""

__version__ = "0.2.0"
