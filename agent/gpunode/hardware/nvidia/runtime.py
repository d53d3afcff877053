"""How NVIDIA's container toolkit appears to a container runtime."""

HANDLER_NAME = "nvidia"
HANDLER_PROGRAM = "nvidia-container-runtime"
