"""The doctor's check of GPU DaemonSets, and the comparison of many hosts."""

import json

import pytest

from gpunode.doctor import daemonsets, fleet
from gpunode.util.errors import GpunodeError
from gpunode.vendors.nvidia.labels import operator_labels

PCI_LABEL = {"feature.node.kubernetes.io/pci-10de.present": "true"}


def daemonset(name, image="registry.invalid/app:1", selector=None, terms=None):
    pod = {"containers": [{"image": image}], "nodeSelector": selector}
    if terms is not None:
        required = {"nodeSelectorTerms": [{"matchExpressions": term} for term in terms]}
        pod["affinity"] = {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}
        }
    return {"metadata": {"name": name, "namespace": "gpu"}, "spec": {"template": {"spec": pod}}}


def expression(key, operator, *values):
    return {"key": key, "operator": operator, "values": list(values)}


def found(item, others=None):
    others = others or {}
    ours = others | PCI_LABEL | {"nvidia.com/gpu.count": "8"}
    installed = daemonsets.parse_daemonsets({"items": [item]})
    return [
        problem.seen
        for problem in daemonsets.examine(installed, others, ours | operator_labels(ours))
    ]


@pytest.mark.parametrize(
    ("terms", "is_selected"),
    [
        ([[expression(*PCI_LABEL, "In", "true")], [expression("other", "Exists")]], True),
        ([[expression(*PCI_LABEL, "Exists"), expression("other", "Exists")]], False),
        ([[expression(*PCI_LABEL, "Exists"), expression("other", "NotIn", "x")]], True),
        ([[expression(*PCI_LABEL, "DoesNotExist")]], False),
        ([[expression("nvidia.com/gpu.count", "Gt", "4")]], True),
        ([[expression("nvidia.com/gpu.count", "Lt", "8")]], False),
        ([[expression(*PCI_LABEL, "Gt", "4")]], False),
        ([[]], False),
    ],
)
def test_node_affinity_is_evaluated_as_the_scheduler_does(terms, is_selected):
    expected = [
        "the DaemonSet gpu/nvidia-device-plugin would select this node once gpunode labels it"
    ] * is_selected

    assert found(daemonset("nvidia-device-plugin", terms=terms)) == expected


def test_the_operators_daemonsets_follow_the_pci_label_unless_the_node_opts_out():
    driver = daemonset("nvidia-driver-daemonset", selector={"nvidia.com/gpu.deploy.driver": "true"})

    assert len(found(driver)) == 1
    assert found(driver, {"nvidia.com/gpu.deploy.operands": "false"}) == []
    assert found(driver, {"nvidia.com/gpu.deploy.driver": "false"}) == []


def test_a_gpu_daemonset_is_known_by_its_name_or_image_and_others_are_ignored():
    assert found(daemonset("cache-warmer", selector=PCI_LABEL)) == []
    assert (
        found(
            daemonset(
                "sriov-device-plugin", "r.invalid/k8snetworkplumbingwg/sriov-network-device-plugin"
            )
        )
        == []
    )
    assert found(daemonset("mofed", "r.invalid/nvidia/mellanox/doca-driver:25")) == []
    assert found(daemonset("sriov", "r.invalid/nvidia/mellanox/sriov-network-device-plugin")) == []
    assert found(daemonset("csi", "r.invalid/k8s/csi-node-driver-registrar")) == []
    assert found(daemonset("nvdp", "r.invalid/nvidia/k8s-device-plugin:v0.17")) == [
        "the DaemonSet gpu/nvdp selects this node"
    ]


@pytest.mark.parametrize("listing", [[], "text", {"items": [{}]}, {"items": 3}, {"kind": "Node"}])
def test_other_json_than_daemonsets_is_refused(listing):
    with pytest.raises(GpunodeError, match="kubectl get daemonsets"):
        daemonsets.parse_daemonsets(listing)


def report(driver="550.163.01", finding=None):
    findings = [{"id": finding, "severity": "fault", "seen": "it is off", "fix": "fix it"}]
    return {
        "state": "fault" if finding else "ok",
        "system": "Debian 12",
        "kernel": "6.1.0",
        "simulated": False,
        "links": [
            {"name": "pci", "facts": ["8 x 10de:2330"]},
            {"name": "module", "facts": [driver]},
        ],
        "findings": findings if finding else [],
    }


REPORTS = {
    "gpu-10": report(),
    "gpu-2": report(),
    "gpu-3": report("535.1"),
    "gpu-4": report(finding="devices.missing"),
    **{
        f"gpu-{n}": {"state": "unreachable", "error": f"no route\nto \x1b[2J{n}"} for n in (5, 6, 7)
    },
}


def test_identical_hosts_are_one_group_and_the_others_say_how_they_differ():
    groups = fleet.compare(REPORTS)["groups"]

    assert [(group["hosts"], group["differs_in"]) for group in groups] == [
        (["gpu-2", "gpu-10"], []),
        (["gpu-3"], ["module"]),
        (["gpu-4"], []),
        (["gpu-5", "gpu-6", "gpu-7"], []),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_compare_prints_a_table_of_the_groups(agent, root, encoding):
    (root / "fleet.json").write_text(json.dumps(REPORTS), encoding)

    shown = agent.cli("compare", root / "fleet.json")

    assert shown.returncode == 2
    assert shown.stdout == (
        "HOSTS  STATE        WHAT\n"
        "    2  ok           gpu-2, gpu-10\n"
        "                      system   Debian 12, kernel 6.1.0\n"
        "                      pci      8 x 10de:2330\n"
        "                      module   550.163.01\n"
        "    1  ok           gpu-3\n"
        "                      module   535.1\n"
        "    1  fault        gpu-4\n"
        "                      fault    devices.missing: it is off\n"
        "                      fix      fix it\n"
        "    3  unreachable  gpu-5, gpu-6, gpu-7\n"
        "                      gpu-5: no route to ?[2J5\n"
        "                      gpu-6: no route to ?[2J6\n"
        "                      gpu-7: no route to ?[2J7\n"
        "7 hosts in 4 groups\n"
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "expected an object"),
        ('{"a": {"state": "ok"}}', "a: not what `gpunode doctor --json` prints"),
        (json.dumps({"a": report() | {"findings": [{"id": "x"}]}}), "a: not what"),
        ('{"a": {"state": 1, "error": ""}}', "a: not what"),
    ],
    ids=range(6),
)
def test_a_file_that_holds_no_reports_is_named(agent, root, text, cause):
    (root / "fleet.json").write_text(text)

    shown = agent.cli("compare", root / "fleet.json")

    assert shown.stderr.startswith(f"gpunode: {root}/fleet.json: {cause}")
