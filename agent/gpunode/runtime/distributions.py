"""Configures the containerd of k3s, RKE2, k0s and MicroK8s.

These distributions generate containerd's files and would overwrite an edit. gpunode writes a
drop-in where one is imported, and otherwise tells the user what to add.
"""

import posixpath

from gpunode.kubelet.layouts import Distribution
from gpunode.runtime import toml_edit
from gpunode.runtime.containerd.editing import VerifiedEdit, verified_edit, verify_settings
from gpunode.runtime.containerd.effective import Containerd
from gpunode.runtime.containerd.files import cri_table
from gpunode.runtime.discovery import Runtime
from gpunode.runtime.model import DesiredConfig, RuntimePlan
from gpunode.runtime.toml_read import errors_in, read_config
from gpunode.util.root import Root

DROP_IN_NAME = "gpunode.toml"
K0S_DROP_IN = f"/etc/k0s/containerd.d/{DROP_IN_NAME}"
K0S_MARKER = "# k0s_managed=true"
K0S_GENERATED_CRI = "/run/k0s/containerd-cri.toml"


def is_generated(root: Root, runtime: Runtime) -> bool:
    """Whether the distribution writes the main file. k0s stops once its marker is removed."""
    if runtime.owner is not Distribution.K0S:
        return runtime.owner is not None
    text = read_config(root, runtime.config)
    return text is None or text.lstrip().startswith(K0S_MARKER)


def has_generated(root: Root, runtime: Runtime) -> bool:
    """Whether the distribution has unpacked containerd and written all of its files.

    That happens at its first start. k0s writes one file to /run, and so must have started in this
    boot.
    """
    text = read_config(root, runtime.config)
    is_incomplete = K0S_GENERATED_CRI in (text or "") and not root.exists(K0S_GENERATED_CRI)
    return runtime.program is not None and text is not None and not is_incomplete


def plan_drop_in(
    containerd: Containerd, owner: Distribution, desired: DesiredConfig
) -> RuntimePlan:
    """Plans a drop-in, or a warning with advice if the distribution imports none.

    The generated files are edited in memory only, to find and verify the missing settings.
    """
    edit = verified_edit(containerd, desired)
    if not edit.settings:
        return RuntimePlan()
    main = edit.before.files[0]
    for pattern in main.strings("imports") if edit.before.release >= (2,) else ():
        directory, name = posixpath.split(pattern)
        if name == "*.toml" and directory.startswith("/") and "*" not in directory:
            path = f"{directory}/{DROP_IN_NAME}"
            texts = {path: _with_settings(containerd, path, main.version, edit)}
            verify_settings(edit.before, containerd.effective(texts), edit.settings)
            return RuntimePlan(texts)
    if owner is Distribution.K0S:
        # With containerd 1.x, k0s itself merges drop-ins into its CRI table, which has the same
        # effect as the edit that was verified in memory.
        version = main.version if edit.before.release >= (2,) else 2
        return RuntimePlan({K0S_DROP_IN: _with_settings(containerd, K0S_DROP_IN, version, edit)})
    return RuntimePlan(warnings=(_advice(owner, edit),))


def _with_settings(containerd: Containerd, path: str, version: int, edit: VerifiedEdit) -> str:
    old = containerd.assumed.get(path, read_config(containerd.root, path))
    with errors_in(path):
        text = toml_edit.assign(old or "", ("version",), version or None)
        return _appended(text, version, edit)


def _appended(text: str, version: int, edit: VerifiedEdit) -> str:
    for key, value in edit.settings.items():
        text = toml_edit.assign(text, (*cri_table(version), *key), value)
    return text


def _advice(owner: Distribution, edit: VerifiedEdit) -> str:
    """Returns instructions for making the edit in the distribution's template."""
    main = edit.before.files[0]
    change = _appended("", main.version, edit).replace(toml_edit.MARK, "").rstrip()
    directory = posixpath.dirname(main.path)
    if owner is Distribution.MICROK8S:
        how = f"Merge this into {directory}/containerd-template.toml, and restart MicroK8s"
    else:
        template = "config-v3.toml.tmpl" if main.version >= 3 else "config.toml.tmpl"
        how = (
            f"When it starts, it adds handlers for the toolkits that it finds, and applies "
            f"`default-runtime` in its config.yaml. For anything else, merge this into "
            f"{directory}/{template}"
        )
    return f"{owner.value} generates {main.path}, so it was left alone. {how}:\n{change}"
