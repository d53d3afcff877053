"""Runs a gpunode command on the host from the payload. plugins/modules documents the options."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ansible import constants
from ansible.errors import AnsibleActionFail
from ansible.plugins.action import ActionBase

OPTIONS = {
    "command": {"type": "list", "elements": "str", "required": True},
    "options": {"type": "dict", "default": {}},
    "files": {"type": "dict", "default": {}},
    "controller_files": {"type": "dict", "default": {}},
    "mode": {"type": "str", "choices": ["read", "change", "apply"], "default": "read"},
}
PAYLOAD_VARIABLE = "gpunode_common_payload_file"

Result = dict[str, Any]


class ActionModule(ActionBase):  # type: ignore[misc]
    """The task gpunode_command. gpunode_rollout uses its public methods too."""

    def run(self, tmp: None = None, task_vars: Any = None) -> Result:
        super().run(tmp, task_vars)
        given = self.validate_argument_spec(OPTIONS)[1]
        arguments = [*given["command"], *as_arguments(given["options"])]
        files = {name: as_bytes(content) for name, content in given["files"].items()}
        for name, path in given["controller_files"].items():
            # This finds the file, and decrypts it, as the copy module would.
            found = self._loader.get_real_file(self._find_needle("files", path))
            files[name] = Path(found).read_bytes()

        if given["mode"] == "read":
            return self.execute(arguments, files, task_vars)
        is_check = self._task.check_mode
        plans_first = is_check or given["mode"] == "change"
        result = self.execute([*arguments, *["--dry-run"] * plans_first], files, task_vars)
        if result.get("failed"):
            return result
        is_changed = bool(result["report"]["changed"])
        diffs = [file["diff"] for file in result["report"].get("files", ()) if self._task.diff]
        if plans_first and is_changed:
            self.say(announcement(result["report"], "Would" if is_check else "About to"), task_vars)
            if not is_check:
                # Ansible would show the diffs only after the change, and not at all if it failed.
                self.say(diffs, task_vars)
                diffs = []
                result = self.execute(arguments, files, task_vars)
                if result.get("failed"):
                    return result

        report = result["report"]
        self.say([*report.get("warnings", ()), *report.get("notes", ())], task_vars)
        return result | {"changed": is_changed, "diff": [{"prepared": diff} for diff in diffs]}

    def execute(
        self, arguments: Sequence[str], files: Mapping[str, bytes], task_vars: Any
    ) -> Result:
        """Runs the command on the host once, and returns the module's result."""
        module_args = {
            "payload": base64.b64encode(self.payload(task_vars).read_bytes()).decode(),
            "arguments": arguments,
            "files": {name: base64.b64encode(content).decode() for name, content in files.items()},
        }
        return dict(self._execute_module(module_args=module_args, task_vars=task_vars))

    def payload(self, task_vars: Any) -> Path:
        """Returns the path of gpunode.pyz on the controller."""
        if PAYLOAD_VARIABLE not in task_vars:
            raise AnsibleActionFail("This task needs the role gpunode_common in its play.")
        path = Path(str(self._templar.template(task_vars[PAYLOAD_VARIABLE])))
        if not path.is_file():
            raise AnsibleActionFail(
                f"There is no {path}. Run `make deb`, or set gpunode_common_payload."
            )
        return path

    def say(self, lines: Iterable[str], task_vars: Any) -> None:
        """Prints lines at once. Ansible would show a result only after the change has been made."""
        if self._task.no_log:
            return
        # A program that reads Ansible's output as JSON must not find our lines in it.
        is_json = constants.DEFAULT_STDOUT_CALLBACK.endswith(("json", "jsonl"))
        for line in lines:
            # Text from a host must not reach the terminal as an escape sequence.
            text = "".join(char if char.isprintable() or char in "\n\t" else "?" for char in line)
            self._display.display(f"{task_vars['inventory_hostname']}: {text}", stderr=is_json)


def as_arguments(options: Mapping[str, Any]) -> Iterator[str]:
    """Yields the command line for the task's `options`."""
    for name, given in options.items():
        for value in given if isinstance(given, list) else [given]:
            if value is True:
                yield f"--{name}"
            elif value is not False and value not in (None, ""):
                yield f"--{name}={value}"


def as_bytes(content: Any) -> bytes:
    return (content if isinstance(content, str) else json.dumps(content)).encode()


def announcement(plan: Mapping[str, Any], verb: str) -> Iterator[str]:
    """Yields a line for each file and each action in a command's plan."""
    yield from (f"{verb} change {file['path']}" for file in plan.get("files", ()))
    yield from (f"{verb} {action}" for action in plan.get("actions", ()))
