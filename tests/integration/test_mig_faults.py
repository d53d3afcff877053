"""A fault in a GPU instance that is followed by a new MIG layout, with the real agent."""

import json


def test_a_new_layout_warns_of_a_fault_and_the_gpu_stays_withdrawn_until_released(agent, kubelet):
    kubelet.start()
    agent.start(simulate="a100-halves", mig_strategy="mixed").wait_until_ok()
    gpu = agent.status()["gpus"][0]
    location = f"PCI:{gpu['pci_address'][:-2]} GPU-I:{gpu['slices'][0]['instance']:02}"
    agent.host.log(f"NVRM: Xid ({location}): 48, pid=1, name=a, DBE")
    kubelet.wait_for_healthy({"mig-3g.20gb": 3})
    whole = [{"devices": [0], "mig-enabled": True, "mig-devices": {"7g.40gb": 1}}]
    file = agent.root / "layouts.yaml"
    file.write_text(json.dumps({"version": "v1", "mig-configs": {"whole": whole}}))

    done = agent.cli("mig", "apply", file)

    assert "GPU 0 is withdrawn for xid.48" in done.stdout + done.stderr
    kubelet.wait_for_healthy({"mig-3g.20gb": 2, "mig-7g.40gb": 0})
    agent.ask("release", gpus=["0"], reason="it was reset")
    kubelet.wait_for_healthy({"mig-3g.20gb": 2, "mig-7g.40gb": 1})
