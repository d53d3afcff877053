"""An old display card beside the GPUs is not a fault, and never decides which driver they get."""

import pytest

from gpunode.config.profile import build_profile
from gpunode.config.settings import Config, HealthConfig
from gpunode.doctor import bus
from gpunode.model import Severity
from gpunode.util.errors import GpunodeError
from gpunode.vendors.nvidia.generations import Flavour
from gpunode.vendors.nvidia.install.needs import read_driver_needs
from gpunode.vendors.nvidia.vendor import Nvidia
from helpers.host import B200, H100, V100
from helpers.rig import Card, Rig

GT_710, GT_1030, T400 = 0x128B, 0x1D01, 0x1FB2
VGA, COMPUTE = 0x030000, 0x030200
EXCLUDE = {"gpus": ["03:00.0"], "exclude": True}


@pytest.fixture
async def start(root):
    """Starts two H100s under `withdraw_all`, beside a card that the driver does not list."""
    rig = Rig(root, count=0)

    async def start(device_id, class_code=VGA, pools=(), flavour=None):
        rig.cards = [Card(0, device_id=H100), Card(1, device_id=H100)]
        rig.cards.append(Card(2, driver=None, device_id=device_id, class_code=class_code))
        rig.view = {"module_flavour": flavour}
        profile = build_profile({"pools": list(pools)})
        rig.configs.set(Config(base_profile=profile, health=HealthConfig(withdraw_all=True)))
        return await rig.start()

    yield start
    await rig.kill()


@pytest.mark.parametrize(
    "card",
    [
        {"device_id": GT_710},
        {"device_id": GT_710, "pools": [EXCLUDE]},
        {"device_id": GT_1030, "flavour": Flavour.OPEN},
        {"device_id": T400, "pools": [EXCLUDE]},
    ],
)
async def test_an_unusable_display_card_is_a_note_and_withdraws_nothing(start, card):
    rig = await start(**card)
    await rig.log_kernel_message(
        "pci 0000:03:00.0: PCIe Bus Error: severity=Uncorrected (Fatal), type=x"
    )

    assert [(p.id, p.severity) for p in rig.statuses.value.problems] == [
        ("gpu.ignored", Severity.NOTE)
    ]
    assert rig.snapshot.resources["nvidia.com/gpu"].healthy_count == 2
    assert len(rig.snapshot.inventories[0].host_pci_devices) == 2


@pytest.mark.parametrize(
    "card",
    [
        {"device_id": T400},
        {"device_id": GT_1030, "flavour": Flavour.PROPRIETARY},
        {"device_id": V100, "class_code": COMPUTE, "flavour": Flavour.OPEN},
        {"device_id": T400, "pools": [{"gpus": ["03:00.0"], "resource": "small"}]},
    ],
)
async def test_a_card_that_should_work_is_still_reported_as_unlisted(start, card):
    rig = await start(**card)

    assert (rig.problems[0], len(rig.withdrawn)) == ("gpu.unlisted", 2)


@pytest.mark.parametrize("driver", [None, "nouveau"])
def test_the_doctor_does_not_recommend_the_display_cards_driver(scratch_host, driver):
    host = scratch_host
    host.add_card(0x02, GT_710, driver, pci_class=VGA)
    host.add_card(0x18)
    host.install_library()
    host.install_module()
    assert "driver.branch_too_new" not in host.driver_findings()

    host.load_module()
    assert host.driver_findings().keys() == {"devices.missing"}
    assert [fact.text for fact in bus.examine([Nvidia(host.root)], 1)] == ["1 x 10de:2330"]


def test_the_doctor_recommends_the_old_driver_if_that_card_is_the_only_one(scratch_host):
    scratch_host.add_card(0x02, GT_710, pci_class=VGA)
    scratch_host.install_module()

    assert scratch_host.driver_findings()["driver.branch_too_new"].fix.endswith("470")


@pytest.mark.parametrize(
    ("console", "gpu", "flavour"),
    [(GT_710, H100, "open"), (GT_1030, B200, "open"), (GT_1030, H100, "proprietary")],
)
def test_the_installer_chooses_for_the_gpus(scratch_host, console, gpu, flavour):
    scratch_host.add_card(0x02, console, pci_class=VGA)
    scratch_host.add_card(0x18, gpu)
    needs = read_driver_needs(scratch_host.root)

    needs.require_branch(580)
    assert needs.choose_flavour(580, ()).value == flavour


def test_the_installer_does_not_drop_an_old_card_that_is_in_use(scratch_host):
    scratch_host.add_card(0x02, GT_1030, "nvidia", pci_class=VGA)
    scratch_host.add_card(0x18)

    with pytest.raises(GpunodeError, match="use 580 or older"):
        read_driver_needs(scratch_host.root).require_branch(590)
