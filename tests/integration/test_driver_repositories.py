"""Repositories that `gpunode driver install` adds, and the keys that apt trusts for them."""

import hashlib
import os

import pytest

from helpers.apt_host import AptHost
from helpers.tools import need
from lab.support import run

pytestmark = pytest.mark.slow
SOURCES = "etc/apt/sources.list.d/gpunode-nvidia.sources"


@pytest.fixture
def host(root):
    return AptHost(root)


@pytest.fixture
def gpg(root):
    need("gpg", "gpgconf")
    environment = {**os.environ, "GNUPGHOME": str(root / "gnupg")}
    (root / "gnupg").mkdir(mode=0o700)
    yield lambda *words: run("gpg", "--batch", "--passphrase=", *words, env=environment)
    run("gpgconf", "--kill", "gpg-agent", env=environment)


def test_a_signed_repository_needs_its_own_key_among_those_given(host, gpg, root, monkeypatch):
    (root / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(root / "tmp"))
    for name, form in (("site", ["--armor"]), ("other", [])):
        gpg("--quick-generate-key", name, "ed25519", "sign", "never")
        gpg(*form, "--output", root / f"{name}.key", "--export", name)
    index = (host.repository / "Packages").read_bytes()
    (root / "Release").write_text(
        "Date: Mon, 01 Jan 2024 00:00:00 UTC\n"
        f"SHA256:\n {hashlib.sha256(index).hexdigest()} {len(index)} Packages\n"
    )
    gpg("-u", "site", "--output", host.repository / "InRelease", "--clearsign", root / "Release")

    other, site = (("--repository-key", root / f"{name}.key") for name in ("other", "site"))
    assert "is not signed" in host.install_error("550", *other)
    assert host.install("550", *other, *site).report["changed"]
    assert not list((root / "tmp").iterdir())
    host.apt("apt-get", "update", "--error-on=any")
    assert "550.90.07" in host.apt("apt-cache", "madison", "libcuda1")


def test_an_added_repository_must_be_reachable(host):
    missing = f"file:{host.root}/nowhere ./"
    assert "could not use the added repositories" in host.install_error(
        "550", "--repository", missing
    )


def test_a_failure_of_the_hosts_own_repository_is_only_a_note(host):
    host.write("etc/apt/sources.list", f"deb [trusted=yes] file:{host.root}/nowhere ./\n")
    assert "could not refresh" in host.install("550", "--dry-run").report["notes"][0]


def test_the_added_entry_is_removed_once_the_host_lists_the_repository_itself(host):
    host.install("550")
    host.add_repository_to_sources()
    report = host.install("550").report
    assert ([file["path"] for file in report["files"]], report["actions"]) == ([f"/{SOURCES}"], [])
    assert not (host.root / SOURCES).exists()
