"""Pure functions from the judged GPUs and the configuration to what is offered."""
