"""k3s, RKE2, k0s and MicroK8s generate containerd's files, so ours is a drop-in or just advice."""

import posixpath

from gpunode.kubelet.layouts import Distribution
from gpunode.runtime import tomltext
from gpunode.runtime.containerd.editing import Edit, proven_edit
from gpunode.runtime.containerd.effective import Containerd
from gpunode.runtime.containerd.files import cri_table
from gpunode.runtime.containerd.proof import prove_settings
from gpunode.runtime.discovery import Runtime
from gpunode.runtime.plan import DesiredConfig, RuntimePlan
from gpunode.runtime.textfiles import ConfigError, read_config
from gpunode.util.root import Root

DROP_IN_NAME = "gpunode.toml"
K0S_DROP_IN = f"/etc/k0s/containerd.d/{DROP_IN_NAME}"
K0S_MARKER = "# k0s_managed=true"
K0S_GENERATED_CRI = "/run/k0s/containerd-cri.toml"


def is_generated(root: Root, runtime: Runtime) -> bool:
    """k0s leaves its file to the operator once the marker is taken out."""
    if runtime.owner is not Distribution.K0S:
        return runtime.owner is not None
    text = read_config(root, runtime.config)
    return text is None or text.lstrip().startswith(K0S_MARKER)


def has_generated(root: Root, runtime: Runtime) -> bool:
    """False before the first start, and for k0s, which writes to /run, before each boot's."""
    text = read_config(root, runtime.config)
    is_incomplete = K0S_GENERATED_CRI in (text or "") and not root.exists(K0S_GENERATED_CRI)
    return runtime.program is not None and text is not None and not is_incomplete


def plan_beside(containerd: Containerd, owner: Distribution, wishes: DesiredConfig) -> RuntimePlan:
    """The generated files are edited in memory only, to learn what is missing and prove it."""
    edit = proven_edit(containerd, wishes)
    if not edit.settings:
        return RuntimePlan()
    main = edit.before.files[0]
    if owner is Distribution.K0S and edit.before.release < (2,):
        # k0s itself merges drop-ins into its CRI table, just as the edit in memory did.
        return RuntimePlan({K0S_DROP_IN: _with_settings(containerd, K0S_DROP_IN, 2, edit)})

    for pattern in main.strings("imports") if edit.before.release >= (2,) else ():
        directory, name = posixpath.split(pattern)
        if name == "*.toml" and directory.startswith("/") and "*" not in directory:
            path = f"{directory}/{DROP_IN_NAME}"
            texts = {path: _with_settings(containerd, path, main.version, edit)}
            prove_settings(edit.before, containerd.effective(texts), edit.settings)
            return RuntimePlan(texts)
    if owner is Distribution.K0S:
        return RuntimePlan(
            {K0S_DROP_IN: _with_settings(containerd, K0S_DROP_IN, main.version, edit)}
        )
    return RuntimePlan(warnings=(_advice(owner, edit),))


def _with_settings(containerd: Containerd, path: str, version: int, edit: Edit) -> str:
    old = containerd.assumed.get(path, read_config(containerd.root, path))
    try:
        text = tomltext.assign(old or "", ("version",), version or None)
        return _appended(text, version, edit)
    except tomltext.TomlError as error:
        raise ConfigError(f"{path}: {error}") from None


def _appended(text: str, version: int, edit: Edit) -> str:
    for key, value in edit.settings.items():
        text = tomltext.assign(text, (*cri_table(version), *key), value)
    return text


def _advice(owner: Distribution, edit: Edit) -> str:
    main = edit.before.files[0]
    change = _appended("", main.version, edit).replace(tomltext.MARK, "").rstrip()
    directory = posixpath.dirname(main.path)
    if owner is Distribution.MICROK8S:
        how = f"Merge this into {directory}/containerd-template.toml, and restart MicroK8s"
    else:
        template = "config-v3.toml.tmpl" if main.version >= 3 else "config.toml.tmpl"
        how = (
            f"When it starts, it adds handlers for the toolkits that it finds, and heeds "
            f"`default-runtime` in its config.yaml. For anything else, merge this into "
            f"{directory}/{template}"
        )
    return f"{owner.value} generates {main.path}, so it was left alone. {how}:\n{change}"
