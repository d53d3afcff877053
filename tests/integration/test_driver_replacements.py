"""Driver packages that the operator added follow the driver, on the real apt and dpkg."""

import pytest

from helpers.apt_host import AptHost
from lab.repository import NEW_DRIVER, OLD_DRIVER, Package, fabric_manager, ubuntu_driver

OLD, NEW, UNNAMED = "535.261.03", "570.172.08", "590.48.01"
# What each depends on, as in Canonical's packages. A package with none survives a change of branch.
LIBRARIES = {"decode": "compute", "encode": "decode", "fbc1": "gl", "gl": "compute", "extra": None}


def package(stem, tag, version, *dependencies):
    """A package that conflicts with the same package of any other branch."""
    revision = f"{version}-0ubuntu1"
    depends = ", ".join(f"{name} (= {revision})" for name in dependencies)
    fields = {"Provides": f"{stem}-any", "Conflicts": f"{stem}-any"}
    return Package(stem + tag, revision, depends, fields)


def libraries(tag, version):
    return [
        package(f"libnvidia-{name}", tag, version, *([f"libnvidia-{needs}{tag}"] if needs else []))
        for name, needs in LIBRARIES.items()
    ]


def nvidia_driver(tag, version):
    """The set under the names of NVIDIA's repository for Ubuntu."""
    return [
        package("libnvidia-compute", tag, version),
        package("nvidia-dkms", tag, version),
        package("nvidia-headless", tag, version, f"nvidia-dkms{tag}", f"libnvidia-compute{tag}"),
        *libraries(tag, version),
    ]


def metapackages(tag, version):
    return [
        package(
            "nvidia-driver",
            tag + flavour,
            version,
            f"nvidia-dkms{tag}{flavour}",
            f"libnvidia-gl{tag}",
        )
        for flavour in ("", "-open")
    ]


@pytest.fixture
def host(root):
    """An Ubuntu host with the proprietary 535 server driver."""
    host = AptHost(root)
    host.write("etc/os-release", "ID=ubuntu\n")
    host.offer(*ubuntu_driver(OLD), *libraries("-535-server", OLD))
    host.offer(*ubuntu_driver(NEW), *libraries("-570-server", NEW))
    host.install("535")
    return host


def add_by_hand(host, *names):
    host.apt("apt-get", "update")
    host.apt("apt-get", "install", "--yes", *names)


def named(host, text):
    return {name for name in host.installed() if text in name}


def test_libraries_that_were_added_by_hand_move_to_the_new_branch_and_back(host):
    host.offer(*nvidia_driver("-570", NEW))
    add_by_hand(host, *(f"libnvidia-{name}-535-server" for name in ("encode", "fbc1", "extra")))
    before = host.installed()
    planned = host.install("570", "--dry-run").report

    done = host.install("570").report

    assert host.held() >= {f"libnvidia-{name}-570-server" for name in LIBRARIES}
    assert named(host, "535") == set()
    assert (done, done["warnings"]) == ({**planned, "dry_run": False}, [])
    assert not host.install("570").report["changed"]
    assert host.install("535").code == 0
    assert host.installed() == before


def test_a_download_fetches_the_replacements_too(host):
    add_by_hand(host, "libnvidia-encode-535-server")
    host.write("etc/apt/sources.list", f"deb [trusted=yes] copy:{host.repository} ./\n")

    host.install("570", "--download-only", added=False)

    assert list(host.root.glob("var/cache/apt/archives/libnvidia-encode-570-server_*.deb"))
    assert named(host, "570") == set()


def test_libraries_follow_to_nvidias_names_with_and_without_a_branch(host):
    host.offer(*nvidia_driver("-570", NEW), *nvidia_driver("", UNNAMED))
    host.offer(Package("nvidia-imex-535", f"{OLD}-1"), Package("nvidia-imex-570", f"{NEW}-1"))
    host.offer(Package("nvidia-imex", f"{UNNAMED}-1"))
    add_by_hand(host, "libnvidia-encode-535-server", "nvidia-imex-535")

    for version, tag in (("570", "-570"), ("590", ""), ("570", "-570")):
        assert host.install(version, "--source", "nvidia").code == 0
        assert named(host, "encode") == {f"libnvidia-encode{tag}"}
        assert named(host, "imex") == {f"nvidia-imex{tag}"}

    assert host.install("570", "--source", "distribution").code == 0
    assert named(host, "encode") == {"libnvidia-encode-570-server"}


def test_a_metapackage_follows_the_flavour(host):
    host.offer(*metapackages("-535-server", OLD), *metapackages("-570-server", NEW))
    add_by_hand(host, "nvidia-driver-535-server")

    assert host.install("570", "--flavour", "open").code == 0
    assert named(host, "nvidia-driver") == {"nvidia-driver-570-server-open"}
    assert host.install("570", "--flavour", "proprietary").code == 0
    assert named(host, "nvidia-driver") == {"nvidia-driver-570-server"}


def test_a_metapackage_does_not_bring_a_module_that_was_not_asked_for(host):
    host.offer(*metapackages("-535-server", OLD), *metapackages("-570-server", NEW))
    add_by_hand(host, "nvidia-driver-535-server")

    report = host.install("570", "--package", "libnvidia-compute-570-server").report

    assert named(host, "dkms-") == set()
    assert named(host, "-gl-") == {"libnvidia-gl-570-server"}
    assert "nvidia-driver-535-server" in report["warnings"][0]


def test_a_library_of_another_architecture_is_replaced_in_that_architecture(host):
    foreign = [package("libnvidia-api", f"-{version[:3]}", version) for version in (OLD, NEW)]
    for library in foreign:
        library.fields["Architecture"] = "i386"
    host.offer(*foreign)
    host.write("etc/apt/apt.conf.d/i386", 'APT::Architectures { "i386"; };\n')
    host.apt("dpkg", f"--root={host.root}", "--force-not-root", "--add-architecture", "i386")
    add_by_hand(host, "libnvidia-api-535:i386")

    assert host.install("570").code == 0

    assert named(host, "api") == {"libnvidia-api-570"}
    assert "libnvidia-api-570:i386" in host.held()


@pytest.mark.parametrize(
    "unusable",
    [
        [],
        [package("libnvidia-ifr1", "-570-server", "570.86.15")],
        [package("libnvidia-ifr1", "-570-server", NEW, "libabsent")],
    ],
    ids=["not offered", "another version", "unmet dependency"],
)
def test_what_has_no_replacement_is_named_before_it_is_removed(host, unusable):
    lost = package("libnvidia-ifr1", "-535-server", OLD, "libnvidia-compute-535-server")
    host.offer(lost, *unusable)
    add_by_hand(host, lost.name, "libnvidia-encode-535-server")
    warning = f"Driver {NEW} has no installable replacement for {lost.name}, which will be removed."

    planned = host.install("570", "--dry-run").report
    assert planned["warnings"] == [warning]
    assert f"remove {lost.name} {lost.version}, with no replacement" in planned["actions"]
    assert host.install("570", "--download-only").report["warnings"] == [warning]
    assert lost.name in host.installed()

    assert host.install("570").report["warnings"] == [warning]
    assert named(host, "encode") == {"libnvidia-encode-570-server"}
    assert host.install("570").code == 0


def test_the_loss_is_printed_before_the_transaction_starts(host):
    lost = package("libnvidia-ifr1", "-535-server", OLD, "libnvidia-compute-535-server")
    host.offer(lost)
    add_by_hand(host, lost.name)
    host.write("etc/apt/apt.conf.d/fail", 'DPkg::Pre-Invoke { "false"; };\n')

    failed = host.install("570")

    assert (failed.code, lost.name in host.installed()) == (2, True)
    assert failed.errors.startswith(f"warning: Driver {NEW} has no installable replacement for")


def test_a_library_that_stays_at_the_old_version_is_named(host):
    host.offer(package("libnvidia-nscq", "-535", OLD))
    add_by_hand(host, "libnvidia-nscq-535")

    [warning] = host.install("570").report["warnings"]

    assert "libnvidia-nscq-535, which will stay at the old version" in warning
    assert host.install("570").code == 0


@pytest.mark.parametrize(
    ("choice", "expected"), [("auto", {"nvidia-fabricmanager-570"}), ("no", set())]
)
def test_fabric_manager_follows_unless_it_is_declined(host, choice, expected):
    host.offer(fabric_manager(OLD), fabric_manager(NEW))
    host.install("535", "--fabric-manager", "yes")

    assert host.install("570", "--fabric-manager", choice).code == 0

    assert named(host, "fabricmanager") == expected


def test_debians_libraries_follow_from_a_tesla_driver_and_then_up_and_down(root):
    host = AptHost(root)
    tesla = "libnvidia-tesla-470"
    host.offer(Package(f"{tesla}-cuda1", "470.256.02-1"))
    host.offer(Package(f"{tesla}-nvcuvid1", "470.256.02-1", f"{tesla}-cuda1"))
    host.offer(Package(f"{tesla}-encode1", "470.256.02-1", f"{tesla}-nvcuvid1"))
    for version in (f"{OLD_DRIVER}-1", f"{NEW_DRIVER}-1"):
        host.offer(Package("libnvcuvid1", version, f"libcuda1 (= {version})"))
        host.offer(Package("libnvidia-encode1", version, f"libnvcuvid1 (= {version})"))
    host.list_repository()
    add_by_hand(host, f"{tesla}-encode1")

    for version in (OLD_DRIVER, NEW_DRIVER, OLD_DRIVER):
        assert host.install(version).code == 0
        assert host.installed()["libnvidia-encode1"] == f"{version}-1"
    assert named(host, "tesla") == set()
