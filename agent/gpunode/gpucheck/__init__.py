"""`gpunode gpu-check`: the agent on real GPUs, judged by nvidia-smi and libcuda."""
