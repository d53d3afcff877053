"""Takes one step of gpunode.fleet.rollout. plugins/modules documents the options.

The steps run on the controller, in the process that Ansible has forked for this task. They reach
the cluster through kubectl, and the host through gpunode_command.
"""

from __future__ import annotations

import json
import os
import sys
import zipimport
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

from ansible.errors import AnsibleActionFail
from ansible.plugins.action import ActionBase

STEPS = ["begin", "prepare", "resume", "verify", "finish", "fail", "switch_off", "switch_on"]
RUN = {
    **{
        name: {"type": "str", "required": True} for name in ("job", "node", "kubectl", "kubeconfig")
    },
    "drain_timeout": {"type": "int", "required": True},
    "drain_force": {"type": "bool", "required": True},
    "status": {"type": "dict", "default": {}},
    "baseline": {"type": "dict", "default": {}},
}
OPTIONS = {
    "step": {"type": "str", "required": True, "choices": STEPS},
    "run": {"type": "dict", "required": True, "options": RUN},
    # The rest are parameters of the steps.
    **{name: {"type": "bool"} for name in ("break_lock", "evict_all", "check_cluster", "preview")},
    **{name: {"type": "int"} for name in ("idle_timeout", "expected_gpus", "timeout")},
    "evict": {"type": "list", "elements": "str"},
    "reason": {"type": "str"},
}


class ActionModule(ActionBase):  # type: ignore[misc]
    """The task gpunode_rollout."""

    def run(self, tmp: None = None, task_vars: Any = None) -> dict[str, Any]:
        super().run(tmp, task_vars)
        # The trip through JSON leaves plain values, without the types that Ansible wraps them in.
        given = json.loads(json.dumps(self.validate_argument_spec(OPTIONS)[1]))
        step, run = given.pop("step"), given.pop("run")
        parameters = {name: value for name, value in given.items() if value is not None}
        command = self._command_action()
        rollouts, errors = import_from(command.payload(task_vars))
        self._apply_environment()

        def on_host(arguments: list[str]) -> Any:
            result = command.execute(arguments, {}, task_vars)
            if result.get("failed"):
                raise errors.GpunodeError(result["msg"])
            return result["report"]

        def say(line: str) -> None:
            lines.append(line)
            command.say([line], task_vars)

        lines: list[str] = []
        rollout = None
        try:
            # The parent of this process is ansible-playbook, which lasts as long as the run.
            rollout = rollouts.Rollout(
                rollouts.Run(**run), os.getppid(), on_host, say, dry_run=self._task.check_mode
            )
            result = getattr(rollout, step)(**parameters) or {}
            if step == "begin":
                result["run"] = asdict(rollout.run)
        except errors.GpunodeError as error:
            result = {"failed": True, "msg": str(error)}
        return {**result, "changed": bool(rollout and rollout.changed), "lines": lines}

    def _command_action(self) -> Any:
        """Returns gpunode_command's action, which has no import path when run from a checkout."""
        task = self._task.copy()
        task.action = task.action.replace("gpunode_rollout", "gpunode_command")
        return self._shared_loader_obj.action_loader.get(
            task.action,
            task=task,
            connection=self._connection,
            play_context=self._play_context,
            loader=self._loader,
            templar=self._templar,
            shared_loader_obj=self._shared_loader_obj,
            collection_list=task.collections,
        )

    def _apply_environment(self) -> None:
        """Gives kubectl the task's `environment`, which its way of logging in may need."""
        environment: dict[str, Any] = {}
        self._compute_environment_string(environment)
        os.environ.update({name: str(value) for name, value in environment.items()})


def import_from(payload: Path) -> tuple[ModuleType, ModuleType]:
    """Imports gpunode's modules `rollout` and `errors` from the payload, and returns them."""
    # Ansible's own hook claims every path inside an installed collection, and cannot read a zip.
    sys.path_hooks.insert(0, zipimport.zipimporter)
    sys.path.insert(0, str(payload))
    try:
        from gpunode.fleet import rollout
        from gpunode.util import errors
    except ImportError as error:
        raise AnsibleActionFail(
            f"{payload} does not fit these roles ({error}). Run `make deb`."
        ) from None
    finally:
        # The payload also has libraries, which must not replace those that Ansible uses.
        sys.path.remove(str(payload))
    return rollout, errors
