import json

import pytest

from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError

CONFIG = {
    "model": {"width": 8, "version": "1.10", "norm": "no", "encoder": {"depth": 2, "heads": 4}},
    "data": {"shape": ["batch", 3], "sizes": [4, 6], "hop.length": {"ms": 5}, "1.10": "key"},
    "texts": ["${seed}", "\\${seed}", "???", "${", "C:\\runs"],
    "train": {"lr": 1e-3},
}
SPREAD = "\n  _target_: net.Net\n  _kwargs_: ${file:c.json,model}\n"


@pytest.fixture
def composed(project):
    project.write("c.json", json.dumps(CONFIG))

    def compose(model, *overrides, more=""):
        project.recipe(
            "r", f"source: {{path: a.pt}}\nmodel: {model}\nartifacts: {{a: {{format: torch}}}}\n{more}"
        )
        return Project(project.root, overrides).compose("r")[0].resolved

    return compose


@pytest.fixture
def value(composed):
    return lambda text: composed(f"\n  _target_: net.Net\n  x: {text}")["model"]["x"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${file:c.json}", CONFIG),
        ("${file:c.json,model.version}", "1.10"),
        ("${file:c.json , model.norm }", "no"),
        ("${file:c.json,train.lr}", 0.001),
        ("${file:c.json,data.sizes.1}", 6),
        ("${file:c.json,data.sizes[-2]}", 4),
        ("${file:c.json,data.hop.length.ms}", 5),
        ("${file:'c.json','data.1.10'}", "key"),
        ("${file:c.json,texts.0}", "${seed}"),
        ("w${file:c.json,model.width}-${file:c.json,texts.0}", "w8-${seed}"),
        ("\\${file:c.json,a}", "${file:c.json,a}"),
    ],
)
def test_values_arrive_as_the_file_has_them(value, text, expected):
    assert json.dumps(value(text)) == json.dumps(expected)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "données (2).JSON",
            '{"a": {"lr": 1e-3, "k": [3, 3], "v": "1.10", "d": "2024-01-02"}}'.encode("utf-16"),
        ),
        ("c.toml", b'\xef\xbb\xbf[a]\r\nlr = 1e-3\r\nk = [3, 3]\r\nv = "1.10"\r\nd = 2024-01-02\r\n'),
        (
            "epoch=3.yml",
            b"unused: !!python/object:x.Y {}\nbase: &b {lr: 1e-3}\n"
            b"a: {<<: *b, k: !!python/tuple [3, 3], v: '1.10', d: 2024-01-02}",
        ),
    ],
)
def test_each_language_reads_the_same(project, value, name, content):
    (project / name).write_bytes(content)
    assert value(f"${{file:{name},a}}") == {"lr": 0.001, "k": [3, 3], "v": "1.10", "d": "2024-01-02"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_from_windows_reads_the_same(project, value, encoding):
    (project / "d.yaml").write_bytes("a:\r\n  b: café\r\n".encode(encoding))
    assert value("${file:d.yaml}") == {"a": {"b": "café"}}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.json", '{\n"a": "café"}'.encode("latin-1"), "d.json, line 2: the file is not UTF-8. Save it as"),
        ("d.yaml", "a: 1\nb: café".encode("latin-1"), "d.yaml, line 2: the file is not UTF-8. Save it as"),
        ("d.toml", "a = 1\n# café".encode("latin-1"), "d.toml, line 2: the file is not UTF-8. Save it as"),
        ("d.toml", "a = 1".encode("utf-16"), "d.toml, line 1: the file is not UTF-8. Save it as"),
        ("d.yaml", b"a:\n\tb: 1", "d.yaml is not valid YAML: .*line 2. Replace the file's tabs with spaces"),
    ],
)
def test_other_encodings_and_tabs_name_the_line_and_the_remedy(project, value, name, content, message):
    (project / name).write_bytes(content)
    with pytest.raises(WeightsmithError, match=message):
        value(f"${{file:{name}}}")


def test_files_serve_shapes_dims_families_and_settings(project, composed):
    project.write("sizes.yaml", "- {name: s, config: c}\n")
    project.write("conf/config.yaml", "release:\n  version: ${file:c.json,model.version}\n")
    more = """
foreach:
  size: ${file:sizes.yaml}
inputs:
  x:
    shape: ${file:${each.size.config}.json,data.shape}
dims:
  batch: ${file:c.json,data.sizes}
seed: ${model._kwargs_.width}
"""
    found = composed(SPREAD, more=more)
    assert (found["inputs"]["x"]["shape"], found["dims"], found["seed"]) == (
        ["batch", 3],
        {"batch": [4, 6]},
        8,
    )
    assert [recipe.name for recipe in Project(project.root).recipes("r")] == ["r-s"]
    assert Project(project.root).settings.release.version == "1.10"


@pytest.mark.parametrize(
    ("text", "content", "message"),
    [
        ("d.json,a", None, "d.json does not exist. Did you mean 'c.json'?"),
        ("c.ini", None, "reads .json, .yaml, .yml, .toml files, and c.ini is none of these"),
        ("c.json,model.widht", None, "'model' in c.json has no key 'widht'. Did you mean 'width'?"),
        ("c.json,zzz", None, "c.json has no key 'zzz'. Choose from: model, data, texts, train."),
        ("c.json,data.sizes.2", None, "'data.sizes' in c.json is a list of 2, and '2' is no index of it"),
        ("c.json,model.width.x", None, "'model.width' in c.json is '8', so it has no key 'x'"),
        ("c.json,a,b", None, "write ${file:PATH} or ${file:PATH,a.b}"),
        ("d.json", '{\n"a": }', "d.json is not valid JSON: Expecting value: line 2"),
        ("d.json", f'{{"a": {2**70}}}', "'a' in d.json is a whole number of more than 64 bits"),
        ("d.toml", "a = ", "d.toml is not valid TOML: Invalid value"),
        ("d.yaml", "a: 1\n b: 2", "d.yaml is not valid YAML: mapping values are not allowed here: line 2"),
        ("d.yaml,a", "a: !!python/name:os.getcwd", "'a' in d.yaml is a tag:yaml.org,2002:python/name:os"),
        ("d.yaml", "a: &a [*a]", "a value in it holds itself"),
    ],
)
def test_a_mistake_names_the_key_and_what_is_there(project, value, text, content, message):
    if content:
        project.write(text.partition(",")[0], content)
    with pytest.raises(WeightsmithError) as caught:
        value(f"${{file:{text}}}")
    assert str(caught.value).startswith("recipes/r.yaml: model.x: ")
    assert message in str(caught.value)


def test_the_kept_composition_follows_the_file_and_only_used_values_count(project, composed, monkeypatch):
    def digest(**changes):
        # Large, so that a change far into the file is seen too.
        project.write("c.json", json.dumps({"padding": "x" * 1_100_000} | CONFIG | changes))
        return Project(project.root).recipes("r")[0].plans["a"].digest

    composed(f"{SPREAD}  width: 3")
    first = digest()
    assert digest(train={}, model=CONFIG["model"] | {"width": 9}) == first
    assert digest(model=CONFIG["model"] | {"norm": "yes"}) != first
    (project / "c.json").unlink()
    with pytest.raises(WeightsmithError, match="does not exist"):
        Project(project.root).recipes("r")
    assert digest() == first
    monkeypatch.delattr(Project, "compose")
    assert digest() == first


def test_kwargs_are_spread_in_every_target_and_written_ones_win(composed):
    inner = "{_target_: net.Part, _kwargs_: '${file:c.json,model.encoder}', heads: null, max_drop: 1}"
    found = composed(
        f"{SPREAD}  width: 3\n  encoder: [{inner}]",
        f"+r.artifacts.a.check.metric={inner}",
        more=f"inputs: {{x: {{shape: [1], data: {inner}}}}}",
    )
    part = {"_target_": "net.Part", "heads": None, "depth": 2, "max_drop": 1}
    assert found["model"] == CONFIG["model"] | {"_target_": "net.Net", "width": 3, "encoder": [part]}
    assert found["inputs"]["x"]["data"] == found["artifacts"]["a"]["check"]["metric"] == part
    with pytest.raises(WeightsmithError, match=r"model\._kwargs_: expected a mapping of arguments, not '8'"):
        composed("{_target_: net.Net, _kwargs_: '${file:c.json,model.width}'}")


@pytest.mark.parametrize(
    ("overrides", "changes"),
    [
        (["r.model.width=3"], {"width": 3}),
        (["r.model._kwargs_.width=3"], {"width": 3}),
        (["r.model.encoder.depth=5", "r.model.encoder.x=1"], {"encoder": {"depth": 5, "heads": 4, "x": 1}}),
        (["r.model.encoder={depth: 5}"], {"encoder": {"depth": 5, "heads": 4}}),
        (["~r.model.encoder.depth=null"], {"encoder": {"heads": 4}}),
    ],
)
def test_an_override_changes_one_value_and_keeps_the_files_others(composed, overrides, changes):
    assert composed(SPREAD, *overrides)["model"] == {"_target_": "net.Net"} | CONFIG["model"] | changes


def test_an_override_deletes_a_spread_argument_and_is_seen_by_interpolations(composed):
    assert "norm" not in composed(SPREAD, "~r.model.norm=null")["model"]
    assert composed(SPREAD, "r.model._kwargs_.width=3", more="seed: ${model._kwargs_.width}")["seed"] == 3


def test_an_override_inside_saved_arguments_keeps_the_others(composed):
    expected = {"_kwargs_": {"_checkpoint_": "args/encoder"}, "depth": 5}
    for model in ("_kwargs_: {_checkpoint_: args}", "encoder: {_checkpoint_: args/encoder}"):
        found = composed(f"{{_target_: net.Net, {model}}}", "r.model.encoder.depth=5")
        assert found["model"]["encoder"] == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("r.source=model", r"model\.n\._checkpoint_: with `source: model` there is no checkpoint"),
        ("r.artifacts.a.check.metric={_target_: m.f, n: {_checkpoint_: n}}", "only among the arguments of"),
        ("r.model.m={_checkpoint_: n, x: 1}", r"model\.m: _checkpoint_ stands alone"),
        ("r.model.m={_target_: {_checkpoint_: n}}", r"model\.m\._target_: expected a dotted name"),
    ],
)
def test_checkpoint_is_refused_where_it_cannot_work(composed, override, message):
    with pytest.raises(WeightsmithError, match=message):
        composed("{_target_: net.Net, n: {_checkpoint_: args/n}}", override)


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("'${file:c.json,model.width} // 2 + 1'", 5),
        ("'(${seed} - -1) * ${file:c.json,data.sizes[1]}'", 24),
        ("${seed} * 2", 6),
        ("'${file:c.json,train.lr} * 16000 // 1'", 16),
        ("'2 ** ${seed} % 5 / 2'", 1.5),
        ("'${calc:'1 + 1'} * 2'", 4),
    ],
)
def test_calc_does_arithmetic_on_values(composed, expression, value):
    found = composed(f"\n  _target_: net.Net\n  bins: ${{calc:{expression}}}", more="seed: 3")["model"][
        "bins"
    ]
    assert found == value and type(found) is type(value)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("'__import__(\"os\").getpid()'", "expected numbers with"),
        ("'seed + 1'", r"value as \$\{a.b\}"),
        ("'${file:c.json,data.sizes} * 2'", "expected numbers with"),
        ("'-3 ** 2'", "in brackets"),
        ("'9 ** 9 ** 9'", "too large"),
        ("'1 // 0'", "divides by zero"),
        ("1, 2", "one expression"),
        ("(1 + 2) * 3", "in quotes"),
    ],
)
def test_calc_refuses_anything_else(composed, expression, message):
    with pytest.raises(WeightsmithError, match=f"model.bins: .*{message}"):
        composed(f"\n  _target_: net.Net\n  bins: ${{calc:{expression}}}")
