import hydra
import pytest
from omegaconf import OmegaConf

from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError
from weightsmith.recipes.recipe import read_recipe

SMALL = "source: {path: a.ckpt}\nartifacts:\n  half: {format: torch, dtype: float16}\n"
FULL = """
defaults:
  - artifacts: [stripped, half]
  - model: narrow
  - _self_
source: {path: a.ckpt}
model: {depth: 3}
inputs:
  preact.conv1: {shape: [batch, 4]}
dims: {batch: 2}
artifacts:
  half: {drop: ['aux.*']}
  onnx: {format: onnx}
  int8: {format: onnx, from: onnx, quantize: dynamic}
"""


@pytest.fixture
def composed(project):
    project.recipe("r", FULL)
    project.write("conf/model/narrow.yaml", "_target_: net.Net\nwidth: 4\n")
    project.write("conf/model/wide.yaml", "_target_: net.Net\nwidth: 64\n")
    return lambda *overrides, name="r": Project(project.root, overrides).compose(name)[0].resolved


def at(data, path):
    for key in path.split("/"):
        data = data[int(key) if isinstance(data, list) else key]
    return data


def test_composition_equals_hydras_own(project, composed):
    project.write("conf/artifacts/stripped.yaml", "stripped: {format: torch, file: s.pth}\n")
    project.write(
        "conf/artifacts/half.yaml", "defaults: [stripped, _self_]\nhalf: {format: torch, dtype: float16}\n"
    )
    project.write("conf/base.yaml", "# @package _global_\ndefaults: [{model: narrow}, _self_]\nseed: 5\n")
    project.write("conf/input/image.yaml", "shape: [1, '${model.width}']\n")
    text = """
    defaults:
      - base
      - artifacts: [half]
      - input@inputs.x: image
      - optional extra: none
      - _self_
      - override model: wide
    source: {path: a.ckpt}
    artifacts: {half: {keep: [a]}}
    """
    project.recipe("r", text)
    with hydra.initialize_config_dir(str(project / "recipes"), version_base="1.3"):
        oracle = hydra.compose("r", [f"hydra.searchpath=['{project / 'conf'}']"])
    expected = read_recipe("r", OmegaConf.to_container(oracle, resolve=True), "r", project.root).resolved
    assert composed() == expected
    assert expected["inputs"]["x"]["shape"] == [1, 64]


def test_a_projects_preset_shadows_the_built_in_one(project, composed):
    assert composed()["artifacts"]["half"]["dtype"] == "float16"
    project.write("conf/artifacts/half.yml", "format: torch\ndtype: bf16\n")
    assert composed()["artifacts"]["half"]["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("override", "path", "value"),
    [
        ("r.artifacts.half.dtype=bfloat16", "artifacts/half/dtype", "bfloat16"),
        ("r.artifacts.half.dtype=torch.half", "artifacts/half/dtype", "float16"),
        ("r.artifacts.half.dtype=null", "artifacts/half/dtype", None),
        ("+r.artifacts.half.check.max_size=5MB", "artifacts/half/check/max_size", 5_000_000),
        ("r.artifacts.half.prune={pattern:2:4}", "artifacts/half/prune/pattern", "2:4"),
        ("r.artifacts.half.prune.pattern=2:4", "artifacts/half/prune/pattern", "2:4"),
        ("r.artifacts.half.drop=[a.*,'b c']", "artifacts/half/drop", ["a.*", "b c"]),
        ("r.artifacts.half.drop=[头.*]", "artifacts/half/drop", ["头.*"]),
        ("r.artifacts.half.file=1.10", "artifacts/half/file", "1.10"),
        ("r.artifacts.half.file=no", "artifacts/half/file", "no"),
        (
            "r.artifacts.onnx.metadata.model.version=1.10",
            "artifacts/onnx/metadata",
            {"model.version": "1.10"},
        ),
        ("r.source.path=epoch=3-step=100.ckpt", "source/path", "epoch=3-step=100.ckpt"),
        ("r.source.path=模型.ckpt", "source/path", "模型.ckpt"),
        ("r.source.path=my run (2),b.ckpt", "source/path", "my run (2),b.ckpt"),
        ("r.source.path=a,b.ckpt", "source/path", "a,b.ckpt"),
        ("r.source.path='a b.ckpt'", "source/path", "a b.ckpt"),
        ("r.source.path=./runs\\a.ckpt", "source/path", "runs/a.ckpt"),
        ("r.source.path=w${model.width}.pt", "source/path", "w4.pt"),
        ("r.source.unwrap=False", "source/unwrap", False),
        ("r.inputs.preact.conv1.shape.1=8", "inputs/preact.conv1/shape", ["batch", 8]),
        ("r.dims.batch=[2,5]", "dims/batch", [2, 5]),
        ("r.model.lr=1e-3", "model/lr", 0.001),
        (
            "r.artifacts.onnx.metadata={v: 1.10, w:'2.50'}",
            "artifacts/onnx/metadata",
            {"v": "1.10", "w": "2.50"},
        ),
        ("r.model.sizes=[1.10,1e3,07]", "model/sizes", [1.1, 1000.0, "07"]),
        (f"r.model.id={2**70}", "model/id", str(2**70)),
        ("r.model=wide", "model/width", 64),
        ("~r.model.depth=null", "model", {"_target_": "net.Net", "width": 4}),
        ("~r.artifacts.half.drop=null", "artifacts/half/drop", []),
    ],
)
def test_overrides(composed, override, path, value):
    assert at(composed(override), path) == value


def test_selection_keeps_parents_and_takes_presets(composed):
    assert list(composed("r.artifacts=[int8,bf16]")["artifacts"]) == ["onnx", "int8", "bf16"]
    assert composed("r.artifacts=[half]")["artifacts"]["half"]["drop"] == ["aux.*"]
    assert composed("r.artifacts.bf16.file=b.pt", "r.artifacts=bf16")["artifacts"]["bf16"]["file"] == "b.pt"
    assert list(composed("+r.artifacts=[bf16]")["artifacts"]) == ["stripped", "half", "onnx", "int8", "bf16"]


def test_groups_and_presets_work_where_no_defaults_list_names_them(project, composed):
    project.recipe("s", SMALL)
    resolved = composed("s.artifacts=[safetensors]", "s.model=wide", name="s")
    assert (list(resolved["artifacts"]), resolved["model"]["width"]) == (["safetensors"], 64)


def test_text_keys_keep_what_yaml_would_convert(project, composed):
    project.write("conf/config.yaml", "project: {vars: {v: 1.10}}\nrelease: {version: 1.10}\n")
    project.recipe(
        "s",
        "source: {path: a, weights: 0123456}\nartifacts:\n  no: {format: torch, file: 'm-${project.vars.v}'}",
    )
    resolved = composed(name="s")
    assert (resolved["source"]["weights"], resolved["artifacts"]["no"]["file"]) == ("0123456", "m-1.10")
    assert Project(project.root).settings.release.version == "1.10"


def test_profiles_and_overrides_compose_over_the_settings(project):
    project.write("conf/config.yaml", "project: {artifacts_dir: a, vars: {x: 1, y: 1}}\n")
    project.write("conf/profile/ci.yaml", "project: {artifacts_dir: b, vars: {x: 2}}\n")
    settings = Project(
        project.root, ["project.vars.x=3", "profile=ci", "project.cache.max_size=1GiB"]
    ).settings
    assert (settings.project.artifacts_dir, settings.project.vars) == ("b", {"x": 3, "y": 1})
    assert settings.project.cache.max_size == 2**30


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "r.artifacts.half.dtpye=fp16",
            "override r.artifacts.half.dtpye=fp16: .*unknown key. Did you mean 'dtype'",
        ),
        ("r.artifacts.hlaf.dtype=fp16", "Did you mean the artifact 'half'"),
        ("r.artifacts.half.format=null", "it has no format. Add one"),
        ("r.artifacts.half.dtype=float61", "'float61' is not allowed. Did you mean 'float16'"),
        ("r.artifacts=[hlaf]", "no artifact or preset 'hlaf'. Did you mean 'half'"),
        ("r.artifacts.half.opset=11", "opset: unknown key"),
        ("r.artifacts.onnx.from=int8", "a cycle: onnx from int8 from onnx"),
        ("r.artifacts.half.from=onnx", "needs weights"),
        ("r.artifacts.half.file=../x.pt", "inside the recipe's folder"),
        ("r.artifacts.half.file=/tmp/x.pt", "inside the recipe's folder"),
        ("r.artifacts.half.file=Stripped.pt", "'stripped' would both write"),
        ("r.artifacts.half.file=onnx.manifest.json", "not ending in"),
        ("r.artifacts.half.prune.sparsity=90", "must be at most 1"),
        ("r.dims.bacth=3", "Did you mean 'batch'"),
        ("r.seed=x", "expected a whole number"),
        ("r.model=wdie", "Did you mean 'wide'"),
        ("r.model=null", "needs the recipe to have `model"),
        ("r.artifacts=[]", "selects no artifact"),
        ("r.source=null", "source: the recipe has none"),
        ("r.source=a.ckpt", r"write `source: \{path: a.ckpt\}`"),
        ("r.source.path=${nope}", "nope"),
        ("r.source.path=${source.path}", "cycle"),
        ("r.source.path=???", "must give it a value"),
        ("r.outputs=[a", "can't be read"),
        ("~r.model.dpeth=null", "no key 'dpeth' to delete. Did you mean 'depth'"),
        ("~r.seed", "write '~r.seed=null'"),
        ("rr.seed=1", "'rr' is not a recipe.*Did you mean 'r'"),
        ("project.artifact_dir=x", "Did you mean 'artifacts_dir'"),
        ("profile=ci", "there is no conf/profile/ci.yaml"),
    ],
)
def test_a_wrong_override_gets_a_message(composed, override, message):
    with pytest.raises(WeightsmithError, match=message):
        composed(override)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"recipes/r.yaml": SMALL.replace("source", "sorce")},
            "recipes/r.yaml: sorce: unknown key. Did you mean 'source'",
        ),
        (
            {"conf/artifacts/half.yaml": "half: {format: torch, dtpye: fp16}"},
            "conf/artifacts/half.yaml: artifacts.half.dtpye",
        ),
        ({"recipes/r.yaml": "defaults: [{artifacts: [hlaf]}]"}, "recipes/r.yaml: .*Did you mean 'half'"),
        ({"recipes/r.yaml": SMALL + "call: 'a${b'"}, "recipes/r.yaml: call: .*Is a } missing"),
        ({"recipes/r.yaml": SMALL + "call: ${oc.env:NO_SUCH_VARIABLE}"}, "NO_SUCH_VARIABLE"),
        (
            {
                "recipes/r.yaml": "defaults: [a]",
                "conf/a.yaml": "defaults: [b]",
                "conf/b.yaml": "defaults: [a]",
            },
            "cycle",
        ),
        ({"recipes/r.yaml": ""}, "recipes/r.yaml: source"),
        ({"recipes/r.yml": SMALL}, "have the same name"),
        ({"recipes/my model.yaml": SMALL}, "Use 'my_model'"),
        ({"recipes/clean.yaml": SMALL}, "Use 'clean_model'"),
        ({"recipes/s.yaml.txt": SMALL}, "rename it to s.yaml"),
        ({"recipes/r.yaml": SMALL.replace("half", "fp.16")}, "Use 'fp_16'"),
    ],
)
def test_a_wrong_file_is_named(project, composed, files, message):
    for name, text in files.items():
        project.write(name, text)
    with pytest.raises(WeightsmithError, match=message):
        composed()


def test_an_artifact_left_empty_keeps_its_preset_and_a_null_removes_it(project, composed):
    presets = "defaults: [{artifacts: [half, bf16]}, _self_]\nsource: {path: a}\n"
    project.recipe("s", presets + "artifacts:\n  half:\n    # drop: [a]\n  bf16: null\n")
    assert list(composed(name="s")["artifacts"]) == ["half"]


def test_a_resolved_recipe_reads_back_the_same(project, composed):
    project.recipe("s", SMALL)
    for name in "rs":
        assert read_recipe(name, composed(name=name), name, project.root).resolved == composed(name=name)
