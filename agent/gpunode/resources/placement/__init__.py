"""Chooses which of the free devices a container should get, for GetPreferredAllocation.

`preference` is the entry point. `affinity` scores each pair of GPUs, `grouping` chooses whole GPUs,
and `packing` chooses partitions.
"""
