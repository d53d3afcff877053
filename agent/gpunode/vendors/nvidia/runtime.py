"""How NVIDIA's container toolkit appears to a container runtime."""

from gpunode.util.root import Root

HANDLER_NAME = "nvidia"
HANDLER_PROGRAM = "nvidia-container-runtime"
RISK_AS_DEFAULT = (
    "A pod that requests no GPU gets all of them if its image sets "
    "NVIDIA_VISIBLE_DEVICES=all, as nvidia/cuda and pytorch/pytorch do."
)
RISK_IF_MISSING = "With the strategies envvar and volume-mounts, pods get no driver without it."
# gpu-operator installs its copy of the toolkit here.
OPERATOR_TOOLKIT = "/usr/local/nvidia/toolkit"
# In other modes, NVIDIA's runtime looks a GPU up in CDI specs that gpunode does not write.
SELF_SUFFICIENT_MODES = ("auto", "legacy", "jit-cdi")
ACCEPTS_VARIABLE = "accept-nvidia-visible-devices-envvar-when-unprivileged"


def config_file(program: str) -> str:
    """Returns the configuration file of NVIDIA's runtime at this path."""
    directory = f"{OPERATOR_TOOLKIT}/.config" if program.startswith(OPERATOR_TOOLKIT) else "/etc"
    return f"{directory}/{HANDLER_PROGRAM}/config.toml"


def obeys_visible_devices(root: Root, program: str | None) -> bool:
    """Returns whether this program gives any container the GPUs in its NVIDIA_VISIBLE_DEVICES."""
    if not program or program.rpartition("/")[2] != HANDLER_PROGRAM:
        return False
    import tomlkit  # It is slow to import, and few hosts need it.

    try:
        config = tomlkit.loads(root.read(config_file(program)) or "").unwrap()
        mode = config.get(HANDLER_PROGRAM, {}).get("mode", "auto")
        driver_root = config.get("nvidia-container-cli", {}).get("root", "/")
    except (tomlkit.exceptions.TOMLKitError, AttributeError):
        return False
    uses_host_driver = driver_root in ("", "/")
    is_accepted = config.get(ACCEPTS_VARIABLE, True) is True
    return is_accepted and uses_host_driver and mode in SELF_SUFFICIENT_MODES
