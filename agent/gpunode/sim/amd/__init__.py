"""Simulates AMD GPUs: `profile` describes them, `tree` builds sysfs, `capture` records them."""
