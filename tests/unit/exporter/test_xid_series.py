"""The Xid gauge shows the Xid of an active fault, and a harmless Xid only for a while."""

from helpers.metrics import scrape


def xid_of(rig, gpu=0):
    sample = scrape(rig.statuses.value, rig.clock).one("DCGM_FI_DEV_XID_ERRORS", gpu=str(gpu))
    assert sample.labels["err_code"] == str(int(sample.value))
    return sample.value


async def test_a_harmless_xid_does_not_hide_an_active_fault(rig):
    await rig.xid(rig.cards[0], 62)
    await rig.xid(rig.cards[0], 45)
    await rig.poll(100)

    assert (xid_of(rig), xid_of(rig, gpu=1)) == (62, 0)
    series = scrape(rig.statuses.value)
    counts = {
        sample.labels["code"]: sample.value for sample in series.all("gpunode_gpu_events_total")
    }
    assert counts == {"xid.62": 1, "xid.45": 1}
    health = series.one("gpunode_gpu_health", gpu="0").labels
    assert (health["state"], health["reason"], health["action"]) == ("withdrawn", "xid.62", "reset")


async def test_a_harmless_xid_shows_for_five_minutes(rig):
    await rig.xid(rig.cards[0], 31)
    await rig.poll(58)
    assert xid_of(rig) == 31

    await rig.poll(3)

    assert xid_of(rig) == 0
