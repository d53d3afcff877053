"""Kubelet's gRPC APIs. `make proto` generates the modules from the .proto files."""
