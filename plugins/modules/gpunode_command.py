"""The half of gpunode_command that runs on the host. plugins/action has the other half."""

from __future__ import annotations

import base64
import json
import signal
import subprocess
import tempfile
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule

DOCUMENTATION = """
module: gpunode_command
short_description: Run a gpunode command on a host that may not have the package
description:
  - Runs C(gpunode COMMAND OPTIONS --json) from gpunode.pyz, which it copies there and removes.
  - Each run takes one ssh round trip, where the script module takes five.
  - It is for this collection's roles, and needs the role gpunode_common in the play.
author: gpunode maintainers
options:
  command:
    description: The command's name and its positional arguments.
    type: list
    elements: str
    required: true
  options:
    description: >-
      The options, by their names without dashes. True is a flag, and a list repeats the option.
      False, null and an empty string leave it out.
    type: dict
    default: {}
  files:
    description: The files that the arguments name, by name. A value that is no string becomes JSON.
    type: dict
    default: {}
  controller_files:
    description: More such files, each given as its path on the controller.
    type: dict
    default: {}
  mode:
    description:
      - C(read) is for a command that changes nothing. It runs in check mode too.
      - C(change) runs the command with C(--dry-run), announces the changes, and makes them if there
        are any. Check mode stops after the announcement.
      - C(apply) runs the command once, with no plan. Check mode adds C(--dry-run).
    type: str
    choices: [read, change, apply]
    default: read
"""

EXAMPLES = """
- name: Load the modules
  gpunode_command:
    command: [kernel, configure]
    options: {module: [overlay, br_netfilter], peermem: false}
    mode: change
  register: result
"""

RETURN = """
report:
  description: The JSON that the command printed. The task fails if it printed none.
  returned: success
  type: dict
exit_code:
  description: The command's exit code, which does not fail the task by itself.
  returned: when the command has run
  type: int
"""

# What the action plugin makes of the options above.
ARGUMENTS = {
    # The payload is no secret, but its megabytes belong in neither the journal nor the result.
    "payload": {"type": "str", "required": True, "no_log": True},
    "arguments": {"type": "list", "elements": "str", "required": True},
    "files": {"type": "dict", "default": {}},
}


def main() -> None:
    module = AnsibleModule(ARGUMENTS, supports_check_mode=True)
    # A lost ssh connection must not stop apt or a rollback halfway. So this process ignores the
    # hangup, and the command gets a session of its own.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    files = {**module.params["files"], "gpunode.pyz": module.params["payload"]}
    with tempfile.TemporaryDirectory(prefix="gpunode-") as scratch:
        for name, content in files.items():
            Path(scratch, name).write_bytes(base64.b64decode(content))
        done = subprocess.run(
            ["/usr/bin/python3", "-I", "gpunode.pyz", *module.params["arguments"], "--json"],
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
    try:
        report = json.loads(done.stdout)
    except ValueError:
        silence = f"gpunode ended with exit code {done.returncode} and printed no JSON"
        module.fail_json(msg=done.stderr.strip() or silence, exit_code=done.returncode)
    module.exit_json(report=report, exit_code=done.returncode)


if __name__ == "__main__":
    main()
