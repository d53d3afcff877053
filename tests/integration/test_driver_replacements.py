"""Driver packages that the operator added are replaced with the driver, by the real apt."""

import pytest

from helpers.apt_host import AptHost
from lab.repository import NEW_DRIVER, OLD_DRIVER, Package, fabric_manager, ubuntu_driver

pytestmark = pytest.mark.slow
OLD, NEW, WITHOUT_BRANCH_IN_NAMES = "535.261.03", "570.172.08", "590.48.01"
# Each library's dependency, as in Canonical's packages. apt does not remove a library that has no
# dependency when the branch changes.
LIBRARIES = {"decode": "compute", "encode": "decode", "fbc1": "gl", "gl": "compute", "extra": None}


def package(stem, suffix, version, *dependencies):
    """A package that conflicts with the same package of any other branch."""
    revision = f"{version}-0ubuntu1"
    depends = ", ".join(f"{name} (= {revision})" for name in dependencies)
    fields = {"Provides": f"{stem}-any", "Conflicts": f"{stem}-any"}
    return Package(stem + suffix, revision, depends, fields)


def libraries(suffix, version):
    return [
        package(
            f"libnvidia-{name}",
            suffix,
            version,
            *([f"libnvidia-{dependency}{suffix}"] if dependency else []),
        )
        for name, dependency in LIBRARIES.items()
    ]


def nvidia_driver(suffix, version):
    """The driver's packages, as NVIDIA's repository for Ubuntu names them."""
    return [
        package("libnvidia-compute", suffix, version),
        package("nvidia-dkms", suffix, version),
        package(
            "nvidia-headless", suffix, version, f"nvidia-dkms{suffix}", f"libnvidia-compute{suffix}"
        ),
        *libraries(suffix, version),
    ]


def metapackages(suffix, version):
    return [
        package(
            "nvidia-driver",
            suffix + flavour,
            version,
            f"nvidia-dkms{suffix}{flavour}",
            f"libnvidia-gl{suffix}",
        )
        for flavour in ("", "-open")
    ]


@pytest.fixture
def host(root):
    """An Ubuntu host with the proprietary 535 server driver."""
    host = AptHost(root)
    host.write("etc/os-release", "ID=ubuntu\n")
    host.publish(*ubuntu_driver(OLD), *libraries("-535-server", OLD))
    host.publish(*ubuntu_driver(NEW), *libraries("-570-server", NEW))
    host.install("535")
    return host


def install_manually(host, *names):
    host.apt("apt-get", "update")
    host.apt("apt-get", "install", "--yes", *names)


def packages_containing(host, text):
    return {name for name in host.installed() if text in name}


def test_manually_installed_libraries_move_to_the_new_branch_and_back(host):
    host.publish(*nvidia_driver("-570", NEW))
    install_manually(
        host, *(f"libnvidia-{name}-535-server" for name in ("encode", "fbc1", "extra"))
    )
    before = host.installed()
    planned = host.install("570", "--dry-run").report

    done = host.install("570").report

    assert host.held() >= {f"libnvidia-{name}-570-server" for name in LIBRARIES}
    assert packages_containing(host, "535") == set()
    assert (done, done["warnings"]) == ({**planned, "dry_run": False}, [])
    assert not host.install("570").report["changed"]
    assert host.install("535").code == 0
    assert host.installed() == before


def test_a_download_fetches_the_replacements_too(host):
    install_manually(host, "libnvidia-encode-535-server")
    host.write("etc/apt/sources.list", f"deb [trusted=yes] copy:{host.repository} ./\n")

    host.install("570", "--download-only", add_repository=False)

    assert list(host.root.glob("var/cache/apt/archives/libnvidia-encode-570-server_*.deb"))
    assert packages_containing(host, "570") == set()


def test_libraries_move_to_nvidias_names_with_and_without_a_branch(host):
    host.publish(*nvidia_driver("-570", NEW), *nvidia_driver("", WITHOUT_BRANCH_IN_NAMES))
    host.publish(Package("nvidia-imex-535", f"{OLD}-1"), Package("nvidia-imex-570", f"{NEW}-1"))
    host.publish(Package("nvidia-imex", f"{WITHOUT_BRANCH_IN_NAMES}-1"))
    install_manually(host, "libnvidia-encode-535-server", "nvidia-imex-535")

    for version, suffix in (("570", "-570"), ("590", ""), ("570", "-570")):
        assert host.install(version, "--source", "nvidia").code == 0
        assert packages_containing(host, "encode") == {f"libnvidia-encode{suffix}"}
        assert packages_containing(host, "imex") == {f"nvidia-imex{suffix}"}

    assert host.install("570", "--source", "distribution").code == 0
    assert packages_containing(host, "encode") == {"libnvidia-encode-570-server"}


def test_a_metapackage_changes_flavour_with_the_kernel_module(host):
    host.publish(*metapackages("-535-server", OLD), *metapackages("-570-server", NEW))
    install_manually(host, "nvidia-driver-535-server")

    assert host.install("570", "--flavour", "open").code == 0
    assert packages_containing(host, "nvidia-driver") == {"nvidia-driver-570-server-open"}
    assert host.install("570", "--flavour", "proprietary").code == 0
    assert packages_containing(host, "nvidia-driver") == {"nvidia-driver-570-server"}


def test_a_metapackage_does_not_pull_in_a_module_that_was_not_asked_for(host):
    host.publish(*metapackages("-535-server", OLD), *metapackages("-570-server", NEW))
    install_manually(host, "nvidia-driver-535-server")

    report = host.install("570", "--package", "libnvidia-compute-570-server").report

    assert packages_containing(host, "dkms-") == set()
    assert packages_containing(host, "-gl-") == {"libnvidia-gl-570-server"}
    assert "nvidia-driver-535-server" in report["warnings"][0]


def test_a_library_of_another_architecture_is_replaced_in_that_architecture(host):
    foreign = [package("libnvidia-api", f"-{version[:3]}", version) for version in (OLD, NEW)]
    for library in foreign:
        library.fields["Architecture"] = "i386"
    host.publish(*foreign)
    host.write("etc/apt/apt.conf.d/i386", 'APT::Architectures { "i386"; };\n')
    host.apt("dpkg", f"--root={host.root}", "--force-not-root", "--add-architecture", "i386")
    install_manually(host, "libnvidia-api-535:i386")

    assert host.install("570").code == 0

    assert packages_containing(host, "api") == {"libnvidia-api-570"}
    assert "libnvidia-api-570:i386" in host.held()


@pytest.mark.parametrize(
    "unusable",
    [
        [],
        [package("libnvidia-ifr1", "-570-server", "570.86.15")],
        [package("libnvidia-ifr1", "-570-server", NEW, "libabsent")],
    ],
    ids=["not available", "another version", "unmet dependency"],
)
def test_a_package_with_no_replacement_is_named_before_it_is_removed(host, unusable):
    unreplaced = package("libnvidia-ifr1", "-535-server", OLD, "libnvidia-compute-535-server")
    host.publish(unreplaced, *unusable)
    install_manually(host, unreplaced.name, "libnvidia-encode-535-server")
    warning = (
        f"Driver {NEW} has no installable replacement for {unreplaced.name}, which will be removed."
    )

    planned = host.install("570", "--dry-run").report
    assert planned["warnings"] == [warning]
    assert (
        f"remove {unreplaced.name} {unreplaced.version}, with no replacement" in planned["actions"]
    )
    assert host.install("570", "--download-only").report["warnings"] == [warning]
    assert unreplaced.name in host.installed()

    assert host.install("570").report["warnings"] == [warning]
    assert packages_containing(host, "encode") == {"libnvidia-encode-570-server"}
    assert host.install("570").code == 0


def test_the_warning_about_a_removal_is_printed_before_the_transaction_starts(host):
    unreplaced = package("libnvidia-ifr1", "-535-server", OLD, "libnvidia-compute-535-server")
    host.publish(unreplaced)
    install_manually(host, unreplaced.name)
    host.write("etc/apt/apt.conf.d/fail", 'DPkg::Pre-Invoke { "false"; };\n')

    failed = host.install("570")

    assert (failed.code, unreplaced.name in host.installed()) == (2, True)
    assert failed.errors.startswith(f"warning: Driver {NEW} has no installable replacement for")


def test_a_library_that_stays_at_the_old_version_is_named(host):
    host.publish(package("libnvidia-nscq", "-535", OLD))
    install_manually(host, "libnvidia-nscq-535")

    [warning] = host.install("570").report["warnings"]

    assert "libnvidia-nscq-535, which will stay at the old version" in warning
    assert host.install("570").code == 0


@pytest.mark.parametrize(
    ("choice", "expected"), [("auto", {"nvidia-fabricmanager-570"}), ("no", set())]
)
def test_fabric_manager_moves_to_the_new_branch_unless_it_is_declined(host, choice, expected):
    host.publish(fabric_manager(OLD), fabric_manager(NEW))
    host.install("535", "--fabric-manager", "yes")

    assert host.install("570", "--fabric-manager", choice).code == 0

    assert packages_containing(host, "fabricmanager") == expected


def test_debians_libraries_move_from_a_tesla_driver_and_then_upgrade_and_downgrade(root):
    host = AptHost(root)
    tesla = "libnvidia-tesla-470"
    host.publish(Package(f"{tesla}-cuda1", "470.256.02-1"))
    host.publish(Package(f"{tesla}-nvcuvid1", "470.256.02-1", f"{tesla}-cuda1"))
    host.publish(Package(f"{tesla}-encode1", "470.256.02-1", f"{tesla}-nvcuvid1"))
    for version in (f"{OLD_DRIVER}-1", f"{NEW_DRIVER}-1"):
        host.publish(Package("libnvcuvid1", version, f"libcuda1 (= {version})"))
        host.publish(Package("libnvidia-encode1", version, f"libnvcuvid1 (= {version})"))
    host.add_repository_to_sources()
    install_manually(host, f"{tesla}-encode1")

    for version in (OLD_DRIVER, NEW_DRIVER, OLD_DRIVER):
        assert host.install(version).code == 0
        assert host.installed()["libnvidia-encode1"] == f"{version}-1"
    assert packages_containing(host, "tesla") == set()
