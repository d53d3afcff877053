"""YAML is parsed without corrections, and other programs' files are read as Go reads them.

The loader in gpunode.pyz must also agree with libyaml.
"""

import json
import runpy

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gpunode.config.compat.mig_parted import read_layout
from gpunode.kubelet.layouts import Distribution
from gpunode.kubelet.settings import arguments_of, data_directory_of, read_settings
from gpunode.util import goyaml
from gpunode.util.root import Root
from gpunode.util.yamlfile import FileError
from lab.support import PROJECT

NBSP = "\N{NO-BREAK SPACE}"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("metrics:\n~~enabled: false", 2),
        ("metrics:\n  enabled:~false", 2),
        ("log_level:~info\nshadow: true", 1),
        ("shadow: true\nlog_level:~info\nsimulate: t4", 2),
        ("labels:\n  file: /a~# A comment.", 2),
        ("labels:\n  file: /a~", 2),
        ("pools:\n- products: ~Tesla T4", 2),
        ("pools:\n- products: [A100,~T4]", 2),
        ("pools:\n- products:\n  - A100\n  ~- T4", 4),
        ("pools:\n- products:\n  - A100\n    ~- T4", 4),
        ("pools:\n- products:\n    -~T4", 3),
        ("profiles:\n  a:\n~~b:", 3),
        ("kind: ConfigMap\ndata:\n  a: |\n    version: v1\n    flags:\n    ~~zzz: 1", 6),
        ('{"shadow":~true}', 1),
    ],
)
def test_a_no_break_space_in_place_of_a_space_is_reported_with_its_line(load, text, line):
    with pytest.raises(
        FileError, match=rf"config.yaml:{line}: YAML reads a no-break space \(U\+00A0\)"
    ):
        load(text.replace("~", NBSP))


@pytest.mark.parametrize(
    "written", ["Tesla~T4", "Tesla:~T4", "Tesla ~T4", "'~T4~'", "Tesla\tT4", '"Tesla\tT4"']
)
def test_a_no_break_space_or_a_tab_inside_a_value_is_kept(load, written):
    written = written.replace("~", NBSP)
    config = load(f"#{NBSP}A comment.\npools:\n- products: {written}\n")
    assert config.base_profile.pools[0].products == (written.strip("'\""),)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (
            "shadow: true\r\nlabels: {file: /Zürich}".encode("cp1252"),
            "2: this line is not valid UTF-8",
        ),
        ("shadow: true\n#".encode("utf-16") + b"\0", "2: this line is not valid UTF-16"),
        ("shadow: true".encode("utf-16-le"), "1: .* UTF-16 without a byte order mark"),
        ("shadow: true".encode("utf-32"), "1: .* may be UTF-32"),
        ("# Zürich\n\n\x1a".encode("utf-16"), r"3: this line has the control character U\+001A"),
        (b"shadow: true\n\t\nsimulate: t4", "2: a tab is not allowed here"),
        (b"```yaml\nshadow: true\n```", "1: a backquote"),
        (b'{\n// Why.\n"shadow": true}', "2: a comment must begin with `#`"),
        (b"labels: {file: '/a\n\nshadow: true\n", "3: this is not valid YAML: .* begins on line 1"),
        (b'\nlabels: {file: "/\\ud83d"}', "2: an escape is only half of a character"),
    ],
)
def test_what_libyaml_refuses_is_reported_with_its_line(load, data, cause):
    with pytest.raises(FileError, match=f"config.yaml:{cause}"):
        load(data)


def test_a_whole_number_may_have_a_point_as_in_json(load):
    assert load('{"pools": [{"replicas": 4.0}]}').base_profile.pools[0].replicas == 4


PayloadLoader = runpy.run_path(str(PROJECT / "packaging/payload/cyaml.py"))["CSafeLoader"]
PIECES = [*"ab:\t \n-#\"'{}[],|>?\\", ": ", ":\t", "\n  ", "\r\n", "- ", " #c", "&a", "*a", "---"]


def events(loader, data):
    try:
        return [
            (type(event), getattr(event, "value", None), getattr(event, "anchor", None))
            for event in iter(loader(data).get_event, None)
        ]
    except yaml.YAMLError:
        return None


@settings(max_examples=1000, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8), st.sampled_from(["utf-8-sig", "utf-16"]))
def test_the_payloads_loader_agrees_with_libyaml(pieces, encoding):
    data = ("key:" + "".join(pieces)).encode(encoding)
    assert events(PayloadLoader, data) == events(yaml.CSafeLoader, data)


@pytest.mark.parametrize("text", ["a: [!T4, A100]", "%YAML 1.1\n---\na: 1", r'a: "\ud83d\ude80"'])
def test_the_payloads_loader_agrees_on_tags_directives_and_escapes(text):
    assert events(PayloadLoader, text.encode()) == events(yaml.CSafeLoader, text.encode())


def test_another_programs_json_keeps_its_types_and_our_limit(tmp_path):
    document = {"a": ["\N{ROCKET}", "010", "y", 1, 1.5, True, None], "<<": {"b": {}}}
    assert (
        goyaml.to_python(goyaml.first_document(json.dumps(document).encode(), tmp_path)) == document
    )
    with pytest.raises(FileError, match="nested deeper"):
        goyaml.first_document(b"[" * 40 + b"]" * 40, tmp_path)


# The expected values are what sigs.k8s.io/yaml 1.6.0 gave.
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: {b: 1}\na: {c: 2}", {"a": {"c": 2}}),
        ("a: 1\n<<: {a: 2}", {"a": 2}),
        ("<<: [{a: 1}, {a: 2}]", {"a": 1}),
        ("a: 1\n---\na: [", {"a": 1}),
        ("a: &x 1\nb: &x 2\nc: *x", {"a": 1, "b": 2, "c": 2}),
        ("[010, 0x10, 0o10, 1_0, 4.0, 1e1, 0b11, 08]", [8, 16, 8, 10, 4, 10, 3, 8]),
        ("[y, N, OFF, yEs, '010', 1:30]", [True, False, False, "yEs", "010", "1:30"]),
    ],
)
def test_another_programs_file_reads_as_in_go(tmp_path, text, expected):
    assert goyaml.to_python(goyaml.first_document(text.encode(), tmp_path)) == expected


def test_nvidias_file_reads_as_the_plugin_reads_it(load):
    config = load(
        "flags: {migStrategy: none}\n"
        "flags: {migStrategy: none, <<: {migStrategy: mixed}}\n"
        "sharing: {timeSlicing: {renameByDefault: y, resources: [{name: gpu, replicas: 010}]}}\n"
        "---\n"
        "flags: {migStrategy: single}\n"
    )
    [pool] = config.base_profile.pools
    assert (config.base_profile.mig_strategy, pool.replicas) == ("mixed", 8)
    assert pool.resource == "nvidia.com/gpu.shared"
    assert [warning.split(":")[1] for warning in config.warnings] == ["1", "5"]


def test_a_first_document_that_is_empty_hides_nvidias_file(load):
    with pytest.raises(FileError, match=":3: NVIDIA's programs read only the empty document above"):
        load("---\n---\nflags: {migStrategy: mixed}")


def test_a_native_key_overrides_a_merged_key_as_yaml_specifies(load):
    config = load("log_level: debug\n<<: [{log_level: error, shadow: true}, {shadow: false}]")
    assert (config.log_level, config.shadow) == ("debug", True)


def test_a_mig_layout_reads_as_mig_parted_reads_it(tmp_path, caplog):
    (path := tmp_path / "layout.yaml").write_text(
        "version: v1\nmig-configs:\n"
        "  a: [{devices: all, mig-enabled: false}]\n"
        "  a: [{devices: [010], mig-enabled: y, mig-devices: {1g.10gb: 7}}]\n"
    )
    [entry] = read_layout(path, "a")
    assert (entry.indexes, entry.is_enabled) == ({8}, True)
    assert ":3: mig-configs.a: ignored, because it is set again on line 4" in caplog.text


def write(root, path, text):
    (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
    (root / path[1:]).write_text(text)


@pytest.mark.parametrize(
    "text",
    [
        "cgroupDriver: cgroupfs\ncgroupDriver:\tsystemd\n",
        "cgroupDriver: systemd\n---\ncgroupDriver: cgroupfs\n",
        "<<: {cgroupDriver: systemd}\n",
        f"cgroupDriver: systemd\nproviderID: a{NBSP}\n",
        json.dumps({"providerID": "\N{ROCKET}", "cgroupDriver": "systemd"}, indent="\t"),
        r'{"providerID": "a:\/\/b", "cgroupDriver": "systemd"}',
    ],
)
def test_kubelets_config_reads_as_kubelet_reads_it(root, text):
    write(root, "/config.yaml", text)
    assert read_settings(Root(root), "/config.yaml", "")["cgroupDriver"] == "systemd"


def test_a_drop_in_of_k3s_replaces_a_list_unless_its_key_ends_in_a_plus(root):
    config = "/etc/rancher/k3s/config.yaml"
    write(root, config, "kubelet-arg: [root-dir=/replaced]")
    write(root, f"{config}.d/1.yaml", "kubelet-arg: [max-pods=9]")
    write(root, f"{config}.d/2.yml", "kubelet-arg+: [v=2]")
    write(root, f"{config}.d/3.yaml.bak", "data-dir: /backup")

    assert arguments_of(Root(root), Distribution.K3S, None) == ["--max-pods=9", "--v=2"]


def test_the_data_directory_of_rke2_may_be_set_in_a_drop_in(root):
    write(root, "/etc/rancher/rke2/config.yaml.d/50-disk.yaml", "data-dir: /data")
    assert data_directory_of(Root(root), Distribution.RKE2, []) == "/data"
