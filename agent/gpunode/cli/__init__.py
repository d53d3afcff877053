"""The gpunode command: parse, call, print."""
