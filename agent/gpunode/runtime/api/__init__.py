"""The CRI messages that gpunode uses. `make proto` generates the modules from cri.proto."""
