"""A key that a template left empty never selects or allows more than was intended."""

import pytest

from gpunode.util.yamlfile import FileError

SHARED = "    resources:\n    - name: gpu\n      replicas: 2\n      devices"
POOL_KEYS = "exclude", "vendor", "gpus", "products", "slices", "whole", "instead_of", "count"


@pytest.mark.parametrize("value", ["", "''", "null", "' '", "[]"])
@pytest.mark.parametrize(
    "text",
    [
        f"sharing:\n  timeSlicing:\n{SHARED}",
        f"sharing:\n  mps:\n{SHARED}",
        *(f"pools:\n- resource: a\n  {key}" for key in POOL_KEYS),
        "profiles:\n  a:\n    pools:\n    - gpus",
        "metrics:\n  tls:\n    certificate: /a\n    key: /b\n    client_ca",
    ],
)
def test_an_empty_restriction_is_refused_with_its_line(load, text, value):
    line, key = len(text.splitlines()), text.split()[-1]
    with pytest.raises(FileError, match=rf"config.yaml:{line}: \S*{key}\S*: "):
        load(f"{text}: {value}\nshadow: false\n")


@pytest.mark.parametrize("value", ["", "[]"])
def test_an_empty_allow_list_adds_no_address(load, value):
    assert load(f"metrics:\n  allow: {value}").metrics.allow == ()


@pytest.mark.parametrize("entry", ["", "''", "203.0.113.256", "203.0.113.7/24", "0.0.0.0"])
def test_an_empty_or_bad_allowed_address_is_reported_with_its_line(load, entry):
    with pytest.raises(FileError, match=r"config.yaml:4: metrics.allow\[1\]: "):
        load(f"metrics:\n  allow:\n  - 192.0.2.1\n  - {entry}\n")
