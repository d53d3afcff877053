"""Prints variables.md from the roles' argument specs."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

ROLES = Path(__file__).parents[1] / "roles"


def section(role: str, spec: dict[str, Any]) -> Iterator[str]:
    yield f"\n## {role}\n\n{spec['short_description']}.\n"
    yield "| Variable | Default | Meaning |\n|---|---|---|"
    for name, option in spec["options"].items():
        choices = " or ".join(f"`{choice}`" for choice in option.get("choices", ()))
        meaning = option["description"].replace("<", "&lt;").replace("|", "\\|")
        meaning = f"{choices}. {meaning}" if choices else meaning
        yield f"| `{name}` | `{json.dumps(option['default'])}` | {meaning} |"


print("# Role variables\n\n`make docs` generates this page from the roles' argument specs.")
for path in sorted(ROLES.glob("*/meta/argument_specs.yml")):
    main = yaml.safe_load(path.read_text())["argument_specs"]["main"]
    print(*section(path.parents[1].name, main), sep="\n")
