"""site.yml where the package is not installed: a preview, and a first run that goes wrong."""

import pytest

pytestmark = pytest.mark.slow


def test_check_mode_shows_the_changes_and_makes_none(node, site):
    node.vm.shell("apt-get purge --yes gpunode; rm /etc/sysctl.d/90-gpunode.conf")

    played = site("--check", "--diff")

    assert played.returncode == 0, played.stdout
    assert "Would install gpunode" in played.stdout
    assert "+fs.inotify.max_user_instances" in played.stdout
    assert (
        node.vm.output("find /etc/gpunode /etc/sysctl.d/*gpunode* /usr/bin/gpunode || true") == ""
    )


def test_a_bad_first_configuration_is_named_each_time_and_can_be_mended(node, site):
    for _ in range(2):
        played = site("--tags=agent", gpunode_agent_config={"simulat": "h100x8"})
        assert played.returncode != 0
        assert "did you mean simulate?" in played.stdout

    played = site("--tags=agent")

    assert played.returncode == 0, played.stdout
    node.wait_until_served()
