"""The operating system around the GPUs: modules, device nodes and limits."""
