"""`gpunode gpu-check`: runs the real agent on this host's GPUs and checks what it reports.

`run` orders the steps, `agent_process` starts the agent, `admission` acts as kubelet, and `output`
writes the report. The comparisons with NVIDIA's tools are in vendors/nvidia/crosscheck.
"""
