"""The public addresses that the playbooks find in a cluster, on the real API server."""

from gpunode.fleet import networks
from gpunode.k8s.kubectl_api import KubectlApi
from helpers.fleet import PODS, pod_spec
from lab.cluster import kubeconfig
from lab.support import LabError, wait_for

DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
ROLES = "/apis/rbac.authorization.k8s.io/v1"


def find(fleet, credentials=None):
    return networks.cluster_networks(KubectlApi(fleet.kubectl, credentials or fleet.kubeconfig))


def add_node(fleet, ranges, **addresses):
    listed = [{"type": kind, "address": address} for kind, address in addresses.items()]
    node = {"metadata": {"generateName": "n"}, "spec": {"podCIDRs": ranges}}
    fleet.cluster.request("POST", "nodes", node | {"status": {"addresses": listed}})


def add_pod(fleet, address, phase="Running"):
    pod = {"metadata": {"generateName": "p"}, "spec": pod_spec()}
    name = fleet.cluster.request("POST", PODS, pod)["metadata"]["name"]
    status = {"phase": phase, "podIP": address, "podIPs": [{"ip": address}]}
    fleet.cluster.request("PATCH", f"{PODS}/{name}/status", {"status": status})


def add_custom(fleet, api_version, kind, *specs):
    """Defines a cluster-wide resource, creates one for each spec, and returns their path."""
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "group": group,
        "scope": "Cluster",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    metadata, path = {"name": f"{plural}.{group}"}, f"/apis/{api_version}/{plural}"
    fleet.cluster.request("POST", DEFINITIONS, {"metadata": metadata, "spec": definition})

    def is_served():
        try:
            return fleet.cluster.get(path)
        except LabError:
            return None

    wait_for(f"{kind} to be served", is_served)
    for spec in specs:
        head = {"apiVersion": api_version, "kind": kind, "metadata": {"generateName": "x"}}
        fleet.cluster.request("POST", path, head | {"spec": spec})
    return path


def test_only_public_addresses_are_listed_from_every_page(fleet, monkeypatch):
    monkeypatch.setattr("gpunode.k8s.api.PAGE_SIZE", 2)
    add_node(fleet, ["10.244.0.0/24", "fd00::/64"], InternalIP="10.0.0.1", Hostname="192.0.2.99")
    add_pod(fleet, "10.244.0.5")
    assert find(fleet) == ([], [])

    add_node(fleet, ["198.51.100.0/25"], InternalIP="10.0.0.2", ExternalIP="203.0.113.7")
    add_node(fleet, ["198.51.100.128/25", "2001:db8:1::/64"], InternalIP="2001:db8::9")
    add_pod(fleet, "198.51.100.4")

    expected = ["198.51.100.0/24", "203.0.113.7/32", "2001:db8::9/128", "2001:db8:1::/64"]
    assert find(fleet) == (expected, [])


def test_calicos_and_ciliums_ranges_are_listed_and_other_pod_addresses_one_by_one(fleet):
    pools = {"cidr": "198.51.100.0/24"}, {"cidr": "192.0.2.0/24", "allowedUses": ["LoadBalancer"]}
    ipam = {"podCIDRs": ["2001:db8:1::/96"], "pools": {"allocated": [{"cidrs": ["2001:db8::/96"]}]}}
    paths = [
        add_custom(fleet, "crd.projectcalico.org/v1", "IPPool", *pools),
        add_custom(fleet, "cilium.io/v2", "CiliumNode", {"ipam": ipam}, {}),
    ]
    add_pod(fleet, "198.51.100.4")
    add_pod(fleet, "203.0.113.5")
    add_pod(fleet, "203.0.113.77", "Succeeded")

    found, [warning] = find(fleet)

    for path in paths:
        fleet.cluster.request("DELETE", path)
    assert found == ["198.51.100.0/24", "203.0.113.5/32", "2001:db8::/96", "2001:db8:1::/96"]
    assert "addresses 203.0.113.5 are in no range" in warning


def test_credentials_that_may_list_only_nodes_get_those_and_a_warning(
    fleet, control_plane, tmp_path
):
    cluster, authority = control_plane
    (tmp_path / "viewer.pem").write_text(authority.issue("viewer"))
    config = tmp_path / "kubeconfig"
    config.write_text(kubeconfig(cluster.url, authority.certificate, tmp_path / "viewer.pem"))
    named, rule = {"metadata": {"name": "viewer"}}, {"apiGroups": [""], "resources": ["nodes"]}
    cluster.request(
        "POST", f"{ROLES}/clusterroles", named | {"rules": [rule | {"verbs": ["list"]}]}
    )
    binding = {
        "roleRef": {"kind": "ClusterRole", "name": "viewer"},
        "subjects": [{"kind": "User", "name": "viewer"}],
    }
    cluster.request("POST", f"{ROLES}/clusterrolebindings", named | binding)
    add_node(fleet, [], InternalIP="203.0.113.7")

    found, warnings = find(fleet, config)

    assert found == ["203.0.113.7/32"]
    assert 'cannot list resource "pods"' in warnings[-1]
