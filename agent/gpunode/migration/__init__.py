"""What would change if the agent took the GPUs over from another plugin."""
