"""Rewrites every generated file: the manual's tables, the dashboard and the PrometheusRule.

`make docs` runs this. A page of the manual is written by hand, except for the text between
`<!-- begin generated: NAME -->` and `<!-- end generated -->`, which is replaced.
"""

import argparse
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

import dashboard
import reference_tables
import troubleshooting_tables

PROJECT = Path(__file__).parents[1]
Sections = dict[str, Callable[[], str]]

PAGES: dict[str, Sections] = {
    "docs/troubleshooting.md": {
        "problems": troubleshooting_tables.problems,
        "gpu-faults": troubleshooting_tables.gpu_faults,
        "alerts": troubleshooting_tables.alerts,
    },
    "docs/reference/configuration.md": {
        "keys": reference_tables.config_keys,
        "size-limits": reference_tables.config_size_limits,
    },
    "docs/reference/nvidia-config-files.md": {
        "plugin-keys": reference_tables.nvidia_plugin_keys,
        "chart-keys": reference_tables.nvidia_chart_keys,
    },
    "docs/reference/metrics.md": {
        "gpunode": reference_tables.gpunode_series,
        "dcgm": reference_tables.dcgm_series,
        "amd": reference_tables.amd_series,
    },
    "docs/reference/role-variables.md": {"roles": reference_tables.role_variables},
}
SECTION = re.compile(r"<!-- begin generated: ([\w-]+) -->\n.*?<!-- end generated -->", re.DOTALL)
PROMETHEUS_RULE_HEADER = """\
---
# The alerts for the Prometheus Operator. `make docs` generates this file from alerts.yml.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gpunode
spec:
"""


def filled_page(path: str, sections: Sections) -> str:
    """Returns the page's text with each generated section brought up to date."""
    text = (PROJECT / path).read_text()
    if sorted(SECTION.findall(text)) != sorted(sections):
        sys.exit(f"{path} must have one pair of markers for each of: {', '.join(sections)}")

    def fill(match: re.Match[str]) -> str:
        name = match[1]
        return f"<!-- begin generated: {name} -->\n\n{sections[name]()}\n\n<!-- end generated -->"

    return SECTION.sub(fill, text)


def prometheus_rule() -> str:
    rules = (PROJECT / "monitoring/alerts.yml").read_text().removeprefix("---\n")
    return PROMETHEUS_RULE_HEADER + textwrap.indent(rules, "  ")


def generated_files() -> Iterator[tuple[str, str]]:
    """Yields the path of each generated file, and the text that it should have."""
    for path, sections in PAGES.items():
        yield path, filled_page(path, sections)
    yield "monitoring/dashboard.json", dashboard.as_json()
    yield "monitoring/prometheus-rule.yml", prometheus_rule()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check", action="store_true", help="write nothing, and fail if a file is out of date"
    )
    only_check = parser.parse_args().check
    stale = {path: text for path, text in generated_files() if (PROJECT / path).read_text() != text}
    if only_check and stale:
        sys.exit(f"These files are out of date, so run `make docs`: {', '.join(stale)}")
    for path, text in stale.items():
        (PROJECT / path).write_text(text)
        print(f"Updated {path}")


if __name__ == "__main__":
    main()
