"""Kubernetes's rules for label syntax. One invalid label makes a whole patch fail."""

import re

MAX_LENGTH = 63
NAME = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"


def label_value(text: str) -> str:
    """Returns the text as a valid label value.

    It is cleaned up as gpu-feature-discovery does it, and then trimmed, which that program omits.
    """
    words = re.sub(r"[^A-Za-z0-9_. -]", "", text).split()
    return "-".join(words).strip("-_.")[:MAX_LENGTH].rstrip("-_.")


def is_valid_label(key: str, value: str) -> bool:
    is_key_valid = re.fullmatch(rf"([a-z0-9][a-z0-9.-]{{0,252}}/)?{NAME}", key)
    return bool(is_key_valid and re.fullmatch(f"({NAME})?", value))
