"""Kubernetes's rules for labels. One that breaks them fails a whole patch."""

import re

MAX_LENGTH = 63
NAME = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"


def label_value(text: str) -> str:
    """gpu-feature-discovery's clean-up, and then the trimming that it lacks."""
    words = re.sub(r"[^A-Za-z0-9_. -]", "", text).split()
    return "-".join(words).strip("-_.")[:MAX_LENGTH].rstrip("-_.")


def is_valid_label(key: str, value: str) -> bool:
    is_named = re.fullmatch(rf"([a-z0-9][a-z0-9.-]{{0,252}}/)?{NAME}", key)
    return bool(is_named and re.fullmatch(f"({NAME})?", value))
