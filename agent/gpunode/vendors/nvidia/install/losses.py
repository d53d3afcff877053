"""Tells the operator which driver packages a plan does not replace."""

from gpunode.vendors.nvidia.install.plan import Plan


def describe_steps(plan: Plan) -> list[str]:
    """Returns the steps as actions. The roles show these, and not the warnings, before they act."""
    return [
        f"{step}, with no replacement" if step.name in plan.unreplaced else str(step)
        for step in plan.steps
    ]


def warnings(plan: Plan) -> list[str]:
    """Returns a warning for the packages that go, and one for those that stop working."""
    removed = {step.name for step in plan.steps if step.after is None}
    unreplaced = set(plan.unreplaced)
    fates = {
        "be removed": unreplaced & removed,
        "stay at the old version and not work with it": unreplaced - removed,
    }
    return [
        f"Driver {plan.version} has no installable replacement for {', '.join(sorted(packages))}, "
        f"which will {fate}."
        for fate, packages in fates.items()
        if packages
    ]
