"""The documentation of gpunode_rollout. The action plugin of that name does all the work."""

DOCUMENTATION = """
module: gpunode_rollout
short_description: Take one step of a rollout on one node
description:
  - Calls the method of that name in gpunode.fleet.rollout, on the controller.
  - It is for this collection's roles, and needs the role gpunode_common in the play.
  - In check mode it only says what it would do.
author: gpunode maintainers
options:
  step:
    description: The step to take.
    type: str
    required: true
    choices: [begin, prepare, resume, verify, finish, fail, switch_off, switch_on]
  run:
    description: For C(begin), the rollout, node and settings. Later, what C(begin) returned.
    type: dict
    required: true
  break_lock:
    description: For C(begin). Take the lock even from a run that may be alive.
    type: bool
  evict_all:
    description: For C(prepare). Evict all pods. Without this or O(evict), it only cordons the node.
    type: bool
  evict:
    description: For C(prepare). The pods to evict, each as NAMESPACE/NAME.
    type: list
    elements: str
  idle_timeout:
    description: For C(prepare). Seconds to wait for the last GPU job, once the agent is paused.
    type: int
  expected_gpus:
    description: For C(verify). How many GPUs must be healthy if the agent had none before.
    type: int
  check_cluster:
    description: For C(verify). Whether kubelet and the Node must agree with the agent.
    type: bool
  timeout:
    description: For C(verify) and C(switch_off). Seconds to wait.
    type: int
  reason:
    description: For C(fail). The reason to record on the Node.
    type: str
  preview:
    description: For C(switch_off) and C(switch_on). Only say what the step would do.
    type: bool
"""

EXAMPLES = """
- name: Drain the node
  gpunode_rollout:
    step: prepare
    run: "{{ gpunode_fleet_run }}"
    evict_all: true
"""

RETURN = """
lines:
  description: What the step printed while it ran, such as the pods that it evicted.
  returned: always
  type: list
run:
  description: The settings, with the agent's C(status) when the run began and the C(baseline).
  returned: from C(begin)
  type: dict
status:
  description: The agent's status, which is empty if the rollout has nothing to verify.
  returned: from C(verify)
  type: dict
has_changes:
  description: Whether the step has changed anything, or as a preview would.
  returned: from C(switch_off) and C(switch_on)
  type: bool
was_off:
  description: Whether the old GPU stack had been switched off already.
  returned: from C(switch_off)
  type: bool
exporters:
  description: The URLs of the old stack's metrics.
  returned: from C(switch_off)
  type: list
"""
