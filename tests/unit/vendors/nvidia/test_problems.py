"""The wording of NVIDIA's problems."""

import pytest

from gpunode.vendors.nvidia import problems


@pytest.mark.parametrize(("version", "name"), [("550.90", "libcuda.so.550.90"), ("", "libcuda.so")])
def test_a_missing_libcuda_is_named_with_its_version_only_if_that_is_known(version, name):
    problem = problems.cuda_missing(version, is_certain=True)

    assert problem.seen.startswith(f"{name} is not installed")
