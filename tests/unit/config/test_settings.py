"""gpunode's own config format: its defaults, its error messages and its limits."""

import json
import os

import fastjsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpunode.config import SCHEMA_FILE
from gpunode.config.metrics import MetricsConfig
from gpunode.config.settings import Config, NodeConfig, load_config
from gpunode.util.root import Root
from gpunode.util.yamlfile import FileError

CLEAN = (
    "# Rack 7, Zürich\npoll_interval_seconds: 2\nmetrics:\n  enabled: false\nnode:\n  name: gpu-1\n"
)
EXPECTED = Config(
    poll_interval_seconds=2, metrics=MetricsConfig(False), node=NodeConfig(name="gpu-1")
)


@pytest.fixture
def errors_for(load, tmp_path):
    def errors_for(content):
        with pytest.raises(FileError) as caught:
            load(content)
        return str(caught.value).replace(f"{tmp_path}/", "").splitlines()

    return errors_for


def test_only_the_default_file_may_be_absent(tmp_path):
    assert load_config(Root(tmp_path)) == Config()
    with pytest.raises(FileError, match=r"chosen\.yaml: cannot be read: No such file"):
        load_config(Root(tmp_path), tmp_path / "chosen.yaml")


def test_a_dangling_symlink_is_an_error_and_not_an_absent_file(tmp_path):
    (tmp_path / "etc/gpunode").mkdir(parents=True)
    (tmp_path / "etc/gpunode/config.yaml").symlink_to("gone")
    with pytest.raises(FileError, match="cannot be read"):
        load_config(Root(tmp_path))


@pytest.mark.parametrize("content", ["", "# nothing\n", "---\n", "{}", "metrics:\nnode: ~\n"])
def test_an_empty_file_or_section_means_the_defaults(load, content):
    assert load(content) == Config()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n"),
        CLEAN.replace(": ", ":\t"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}...\n",
        f"---\n{CLEAN}---\n",
        CLEAN.replace("2", '"2"').replace("false", "'False'"),
        CLEAN.replace("false", "no"),
        CLEAN.replace("2", "0.2E+1"),
        json.dumps(EXPECTED.as_document(), indent=2),
        json.dumps(EXPECTED.as_document(), indent="\t"),
    ],
)
def test_line_ends_encodings_and_quotes_do_not_change_the_settings(load, content):
    assert load(content) == EXPECTED


@pytest.mark.parametrize("name", ["0123", "no", "1e3", "2026-01-01"])
def test_text_stays_as_typed(load, name):
    assert load(f"node:\n  name: {name}\n").node.name == name


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("metrics:\n  listne: x", "2: metrics.listne: unknown key; did you mean metrics.listen?"),
        ("logLevel: info", "1: logLevel: unknown key; did you mean log_level?"),
        ("poll_interval: 1", "1: poll_interval: unknown key; did you mean poll_interval_seconds?"),
        ("metrics:\nlisten: x", "2: listen: unknown key; did you mean metrics.listen?"),
        ("node_name: x", "1: node_name: unknown key; did you mean node.name?"),
        (
            "metrics:\n  zzz: 1",
            "2: metrics.zzz: unknown key; the keys allowed here are enabled, listen",
        ),
        ("log_level: loud", "1: log_level: 'loud' is not one of debug, info, warning, error"),
        ("poll_interval_seconds: 5s", "1: poll_interval_seconds: '5s' is not a number"),
        ("poll_interval_seconds: .nan", "1: poll_interval_seconds: '.nan' is not a number"),
        ("poll_interval_seconds: 60", "1: poll_interval_seconds: '60' must be smaller than or"),
        ("metrics:\n  enabled: maybe", "2: metrics.enabled: 'maybe' is not true or false"),
        ("metrics:\n  listen: :65536", "2: metrics.listen: ':65536' is not valid; write it like"),
        ("metrics: false", "1: metrics: the value must be a mapping, such as `enabled: ...`"),
        ("log_level: [info]", "1: log_level: this must be a single value"),
        ("log_level: info\nlog_level: debug", "2: log_level: this key is already set on line 1"),
        ("metrics:\n\tenabled: true", "2: a tab is not allowed here"),
        ("log_level: 'info", "1: this is not valid YAML"),
        ("log_level: info\n---\nsimulate: t4", "3: a second YAML document"),
        ("\n\x7fELF", "2: this line has the control character U+007F"),
        ("metrics: &m\n  <<: *m", "2: *m refers to itself"),
        ("[" * 10_000, "1: the values are nested deeper than the limit of 32"),
    ],
)
def test_an_error_is_reported_with_file_line_and_key(errors_for, content, message):
    [error] = errors_for(content)
    assert error.startswith(f"config.yaml:{message}")


def test_an_emoji_is_read_unless_it_is_escaped_in_two_halves(load):
    path = "/etc/\N{ROCKET}.conf"
    document = {"node": {"kubeconfig": path}}
    for text in (
        json.dumps(document, ensure_ascii=False),
        r'node: {kubeconfig: "/etc/\U0001F680.conf"}',
    ):
        assert load(text).node.kubeconfig == path
    with pytest.raises(FileError, match=":3: an escape is only half of a character"):
        load(json.dumps(document, indent=1))


def test_all_errors_are_reported_together(errors_for):
    found = errors_for("log_level: x\nmetric: {}\nnode:\n  name: Not_A_Name\n")
    assert [line.split(":")[1] for line in found] == ["1", "2", "4"]


def test_input_past_a_limit_is_refused(errors_for):
    bomb = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    assert "more than the limit of 20000 values" in errors_for(bomb)[0]
    assert errors_for("#" * 300_000) == [
        "config.yaml: the file is larger than the limit of 256 KiB"
    ]


def test_a_fifo_without_a_writer_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    assert load_config(Root(tmp_path), tmp_path / "fifo") == Config()


WORDS = ["metrics", "node", "name", "listen", "log_level", "<<", "&a", "*a", "!!set", '"\\U', "5"]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.binary() | st.lists(st.sampled_from([*WORDS, ": ", "\n  ", *"\n -?[]{},'"])).map("".join))
def test_any_input_gives_a_config_or_an_error_that_names_the_file(load, content):
    try:
        result = load(content)
    except FileError as error:
        result = str(error)
    assert isinstance(result, Config) or "config.yaml" in result


def test_the_published_schema_has_the_same_keys_and_defaults_as_the_code():
    schema = json.loads(SCHEMA_FILE.read_text())
    fastjsonschema.compile(schema)

    def defaults(section):
        if "properties" not in section or "required" in section:
            return section.get("default")
        return {name: defaults(child) for name, child in section["properties"].items()}

    assert defaults(schema) == json.loads(json.dumps(Config().as_document()))
