"""Loads and validates the agent's configuration.

`settings`, `profile` and `metrics` define the settings, and `settings.load_config` is the entry
point. `config_file` parses one file with `schema_reader`, which checks YAML against schema.json and
gets its "did you mean" from `suggestions`. `compat` reads other projects' formats, and `previous`
loads the settings that were saved before an upgrade.
"""

from pathlib import Path

SCHEMA_FILE = Path(__file__).with_name("schema.json")
