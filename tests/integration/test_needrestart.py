"""Tests the needrestart override with the configuration and code of Debian's needrestart."""

import re
import shutil

import pytest

from helpers.tools import need
from lab.debian import unpacked
from lab.support import PROJECT, run

pytestmark = pytest.mark.slow
DEBIAN = PROJECT / "packaging/debian"
NOT_RESTARTED = [
    "gpunode-mps@GPU-5e1b0c2a-7d3f-4c1e-9a55-0123456789ab.service",
    "gpunode-prepare.service",
    "nvidia-fabricmanager.service",
]
OTHERS = ["cron.service", "gpunode-checkup.service", "gpunode.service", "docker.service"]


def restarted(package, etc, units):
    """Returns the units that needrestart would restart, with its settings moved to `etc`."""
    settings = (package / "etc/needrestart/needrestart.conf").read_text()
    (etc / "needrestart.conf").write_text(settings.replace("/etc/needrestart", str(etc)))
    program = (package / "usr/sbin/needrestart").read_text()
    loading = re.search(r"^eval do \{.*?^die [^\n]*", program, re.M | re.S)[0]
    matching = re.search(r"my \$restart = !\$nrconf\{defno\};.*?last;\s*\}", program, re.S)[0]
    ordering = "".join(re.findall(r"my @sorted_override_rc_keys\b[^;]*;", program))  # Not in 3.6.
    script = f"""
        use strict; use warnings;
        my ($LOGPREF, $opt_c, @units) = ("", @ARGV);
        my %nrconf = (verbosity => 1);
        {loading}
        {ordering}
        foreach my $rc (@units) {{ {matching} print "$rc\\n" if $restart; }}
    """
    done = run("perl", "-e", script, etc / "needrestart.conf", *units)
    assert done.stderr == ""
    return done.stdout.split()


@pytest.mark.parametrize("suite", ["bookworm", "trixie"])
def test_needrestart_skips_the_units_that_jobs_need_and_keeps_its_other_rules(tmp_path, suite):
    need("perl")
    package, units = unpacked("needrestart", suite), NOT_RESTARTED + OTHERS
    others = [unit for unit in OTHERS if unit != "docker.service"]
    assert restarted(package, tmp_path, units) == NOT_RESTARTED + others

    lines = (line.split() for line in (DEBIAN / "install").read_text().splitlines())
    [source] = (name for name, directory in lines if directory == "etc/needrestart/conf.d")
    (tmp_path / "conf.d").mkdir()
    shutil.copy(DEBIAN.parent / source, tmp_path / "conf.d")

    assert restarted(package, tmp_path, units) == others
