"""Prints prometheus-rule.yml from alerts.yml."""

import textwrap
from pathlib import Path

HEAD = """\
---
# For the Prometheus Operator. `make docs` generates this from alerts.yml.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gpunode
spec:
"""
rules = Path(__file__).with_name("alerts.yml").read_text().removeprefix("---\n")
print(HEAD + textwrap.indent(rules, "  "), end="")
