"""Sources that observe GPUs, one for each vendor."""
