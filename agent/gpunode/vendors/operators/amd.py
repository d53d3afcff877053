"""Takes nodes out of a DeviceConfig, by which AMD's GPU operator decides where its pods run."""

from collections.abc import Iterator
from functools import partial

from gpunode.k8s.api import Api, ApiError, Object, name_of, node_path, object_path, set_entry

KIND = "DeviceConfig"
DEVICE_CONFIGS = "/apis/amd.com/v1alpha1/deviceconfigs"
# A DeviceConfig can require a label but not exclude one, so the nodes that it keeps get this label.
SELECTOR_LABEL = "gpunode/amd-operator"


def manages_driver(config: Object) -> bool:
    """Returns whether the operator would unload the driver of a node that leaves this config."""
    return bool((config["spec"].get("driver") or {}).get("enable"))


def add_selector(api: Api, config: Object) -> Iterator[str]:
    """Makes a DeviceConfig follow SELECTOR_LABEL, and yields the action if it took one."""
    if SELECTOR_LABEL not in (config["spec"].get("selector") or ()):
        for node in api.items("/api/v1/nodes", labelSelector=f"!{SELECTOR_LABEL}"):
            api.edit(node_path(node["metadata"]["name"]), _keep_under_operator)
        api.edit(object_path(DEVICE_CONFIGS, config["metadata"]), partial(_set_selectors, "true"))
        yield (
            f"label every node {SELECTOR_LABEL}=true and add that to the selector of "
            f"the DeviceConfig {name_of(config)}, which restarts its pods once"
        )


def remove_selectors(api: Api) -> Iterator[str]:
    """Restores every DeviceConfig, and yields the actions that it took."""
    for config in _device_configs(api):
        if api.edit(object_path(DEVICE_CONFIGS, config["metadata"]), partial(_set_selectors, None)):
            yield f"restore the DeviceConfig {name_of(config)}"


def _device_configs(api: Api) -> list[Object]:
    try:
        return api.items(DEVICE_CONFIGS)
    except ApiError as error:
        if error.reason != "NotFound":
            raise
        return []


def _keep_under_operator(node: Object) -> None:
    node["metadata"].setdefault("labels", {}).setdefault(SELECTOR_LABEL, "true")


def _set_selectors(value: str | None, config: Object) -> None:
    """Sets our label in every selector, since a section with its own ignores the top-level one."""
    spec = config["spec"]
    sections = [
        section
        for section in spec.values()
        if isinstance(section, dict) and section.get("selector")
    ]
    for section in (spec, *sections):
        set_entry(section, "selector", SELECTOR_LABEL, value)
