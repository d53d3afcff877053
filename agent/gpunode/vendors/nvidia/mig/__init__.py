"""Dividing GPUs as a layout asks, now and at each boot."""
