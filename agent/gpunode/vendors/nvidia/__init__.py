"""Everything that gpunode knows about NVIDIA."""
