"""apt's preferences, as a list of exact versions."""

import re
from collections.abc import Mapping

# Above 1000, apt prefers the version even to a newer one that is installed.
PRIORITY = 1001


def render_pins(versions: Mapping[str, str]) -> str:
    return "\n".join(
        f"Package: {name}\nPin: version {version}\nPin-Priority: {PRIORITY}\n"
        for name, version in sorted(versions.items())
    )


def pinned_names(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"^Package: (\S+)$", text, re.M))
