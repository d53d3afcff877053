"""Gets from the judged GPUs to what kubelet is offered, and has the host ready for it."""
