"""The rules by which the roles and playbooks may depend on one another."""

import re

import pytest
import yaml

from lab.support import PROJECT

ROLES = sorted(path.name for path in (PROJECT / "roles").iterdir())


def source_of(user):
    """Returns the text of a role, or of the playbooks or the plugins."""
    directory = PROJECT / "roles" / user if user in ROLES else PROJECT / user
    patterns = ["*/*.yml", "*/*.j2"] if user in ROLES else ["*.yml", "*/*.py"]
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    return "\n".join(path.read_text() for path in paths if not path.parent.is_symlink())


def interface_of(role):
    """Returns the role's documented names: its variables, and whatever its README has as code."""
    directory = PROJECT / "roles" / role
    defaults = yaml.safe_load((directory / "defaults/main.yml").read_text())
    return {*defaults, *re.findall(r"`(\w+)`", (directory / "README.md").read_text())}


@pytest.mark.parametrize("user", [*ROLES, "playbooks", "plugins"])
def test_nothing_uses_another_roles_private_variables(user):
    others = "|".join(role for role in ROLES if role != user)

    assert re.findall(rf"__(?:{others})_\w+", source_of(user)) == []


@pytest.mark.parametrize("role", ROLES)
def test_a_roles_private_variables_have_its_name(role):
    names = re.findall(r"\b__gpunode\w*", source_of(role))

    assert [name for name in names if not name.startswith(f"__{role}_")] == []


@pytest.mark.parametrize("role", ROLES)
def test_a_role_documents_every_variable_and_task_file_that_others_use(role):
    others = "\n".join(source_of(user) for user in [*ROLES, "playbooks"] if user != role)

    variables = re.findall(rf"\b{role}_\w+", others)
    task_files = re.findall(rf"(?:name|role): {role},?\s+tasks(?:_from)?: (\w+)", others)

    assert {*variables, *task_files} - interface_of(role) == set()
