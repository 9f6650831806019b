"""A mistake on the command line is answered with the line to type, and that line works."""

import re
import shlex

import pytest
import yaml

import weightsmith
from weightsmith.cli.main import main
from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError
from weightsmith.recipes.recipe import read_recipe
from weightsmith.tasks.messages import corrected_line

HALF = "net.artifacts.half"
GRAPH = "mlp.artifacts.graph"


def line_meant(output):
    assert output.startswith("error: "), output
    return output.rpartition("\nRun: ")[2].strip()


@pytest.fixture
def refuse(small, monkeypatch, capsys):
    """Runs a `weightsmith` command that opens no dodo.py in this process, and gives its error."""
    monkeypatch.chdir(small.root)

    def run(line):
        assert main(shlex.split(line)) == 2
        shown = capsys.readouterr()
        assert shown.out == "" and shown.err.startswith("error: ")
        return shown.err

    return run


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("weightsmith build net:half", "doit net:half"),
        ("doit status --json", "weightsmith status --json"),
        # doit refuses this one before it loads dodo.py.
        ("doit --dtype bf16 net:stripped", "doit net:stripped net.artifacts.stripped.dtype=bfloat16"),
        ("doit version=1.0", "doit release release.version=1.0"),
        ("doit net -n 2", "doit -n 2 net"),
        ("doit net.safetensors", "weightsmith init net.safetensors"),
        (
            "weightsmith config mlp dtype=int8",
            f"weightsmith config mlp {GRAPH}.quantize=dynamic {GRAPH}.dtype=null",
        ),
        (
            "weightsmith convert net.safetensors -o a.pt --half",
            "weightsmith convert net.safetensors a.pt dtype=half",
        ),
    ],
)
def test_the_line_that_is_suggested_works(small, typed, meant):
    assert line_meant(small.run(*shlex.split(typed), ok=False).output) == meant
    small.run(*shlex.split(meant))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("dtype=float16", f"{HALF}.dtype=float16"),
        ("--dtype=half", f"{HALF}.dtype=float16"),
        ("--bf16 net:stripped", "net:stripped net.artifacts.stripped.dtype=bfloat16"),
        ("net.half.dtype=float32", f"{HALF}.dtype=float32"),
        ("net:half.sparsity=0.5", f"{HALF}.prune.sparsity=0.5"),
        ("net:half --keep-dtype 'norm.*'", f"net:half '{HALF}.keep_dtype=norm.*'"),
        (f"{HALF}.quantize=fp16", f"{HALF}.dtype=float16"),
        ("quantize=4bit", f"mlp {GRAPH}.quantize=int4 {GRAPH}.dtype=null"),
        ("--strict net", "net project.strict=true"),
        ("net --no-unwrap", "net net.source.unwrap=false"),
        ("batch=4", "mlp mlp.dims.batch=4"),
        ("model.depth=3", "mlp mlp.model.depth=3"),
        ("--format bf16", "net.artifacts=bf16"),
        ("release --version 1.10 --archive zip", "release release.version=1.10 release.archive=zip"),
        ("release 1.0", "release release.version=1.0"),
        ("project.version=2", "release release.version=2"),
        ("recipes/net.yaml", "net"),
        ("net half", "net:half"),
        ("net/half", "net:half"),
        ("all -j4 --cont", "-n 4 --cont"),
        ("-k clean --dry-run half", "clean -k --dry-run net:half"),
        # What is right stays as it is.
        (f"net {HALF}.dtype=bfloat16 net.artifacts.new.format=torch", None),
    ],
)
def test_doits_arguments_are_corrected(small, typed, meant):
    line = corrected_line(small.root, shlex.split(typed))
    assert shlex.join(line) == f"doit {meant or typed}"
    Project(small.root, [word for word in line if "=" in word])


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("make", "doit"),
        ("run net --seed 1", "doit net net.seed=1"),
        ("clean", "doit clean"),
        ("list --all", "doit list --all"),
        ("report", "doit report"),
        ("relase 1.0", "doit release release.version=1.0"),
        ("net:half", "doit net:half"),
        ("--dtype float16", f"doit {HALF}.dtype=float16"),
        ("release --version", "doit release release.version=VALUE"),
        ("help build", "doit help"),
        ("stauts --json", "weightsmith status --json"),
        ("compare a b", "weightsmith diff a b"),
        ("status --dtype float16", f"weightsmith status {HALF}.dtype=float16"),
        ("cache info --remote=shared", "weightsmith cache info project.cache.remote=shared"),
        ("inspect net.safetensors --device cuda", "doit project.device=cuda"),
        ("inspect net.safetensors weights=ema", "weightsmith inspect net.safetensors --weights=ema"),
        ("inspect net.safetensor", "weightsmith inspect net.safetensors"),
        ("init google/bert-tiny", "weightsmith init hf://google/bert-tiny"),
        (
            "convert net.safetensors b.pt --weights=ema",
            "weightsmith convert net.safetensors b.pt source.weights=ema",
        ),
        ("convert net.safetensors b.pt bf16", "weightsmith convert net.safetensors b.pt dtype=bf16"),
    ],
)
def test_weightsmiths_arguments_are_corrected(refuse, typed, meant):
    assert line_meant(refuse(typed)) == meant


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("quantize net.safetensors", "It is a key, RECIPE.artifacts.ARTIFACT.quantize."),
        ("xyzzy", "Choose from: init, record"),
        ("init net.safetensors --dtype float16", "then: doit RECIPE.artifacts.ARTIFACT.dtype=float16"),
        ("status --sead 1", "there is no option --sead"),
        ("status net --dtype int8", "{format: onnx, quantize: dynamic}"),
        ("convert net.safetensors b.pt --dtype int8", "convert runs no model"),
        ("convert net.safetensors dtype=float16", "name the file to write"),
        ("tune net:half", "required: --for\nusage: weightsmith tune"),
    ],
)
def test_other_mistakes_get_their_remedy(refuse, typed, message):
    assert message in refuse(typed)


def test_away_from_the_projects_folder(small, refuse, monkeypatch, tmp_path):
    monkeypatch.chdir(small / "recipes")
    assert line_meant(refuse("build net")) == "doit -k net"
    monkeypatch.chdir(tmp_path)
    assert "first run: weightsmith init CHECKPOINT" in refuse("build")


def test_a_suggested_line_hides_a_urls_secret(refuse):
    assert "hunter2" not in refuse("convert net.safetensors b.pt --lora https://me:hunter2@localhost/a")


def test_the_users_own_names_are_no_mistakes(project, small):
    project.recipe(
        "verify",
        {"source": {"path": str(small / "net.safetensors")}, "artifacts": {"a": {"format": "torch"}}},
    )
    project.append(
        "dodo.py",
        """
        from doit import get_var

        def task_status():
            return {"actions": [], "doc": get_var("seed", "")}

        def task_build():
            return {"actions": [], "params": [{"name": "dtype", "long": "dtype", "default": ""}]}
        """,
    )
    project.doit("status", "verify", "seed=1", "build", "--dtype", "float16")
    # Nor are they blamed for another error.
    project.recipe("verify", "artifacts: {}")
    for words in (["verify", "seed=1", "status"], ["verify", "build", "--dtype", "float16"]):
        assert project.doit(*words, ok=False).output.startswith("error: recipes/verify.yaml: source")


def test_the_api_raises_the_message_without_its_prefix(small):
    with pytest.raises(WeightsmithError, match=r"^there is no recipe or task 'nett'"):
        weightsmith.build(small.root, ["nett"])


def recipe_with(artifact, tmp_path, **keys):
    recipe = {"source": {"path": "model"}, "kind": "transformers", "artifacts": {"a": artifact}, **keys}
    return read_recipe("r", recipe, "r.yaml", tmp_path)


@pytest.mark.parametrize(
    ("artifact", "advice"),
    [
        ("{format: onnx, dtype: int8}", ["quantize: dynamic", "quantize: static"]),
        ("{format: onnx, quantize: int8}", ["quantize: dynamic", "quantize: static"]),
        ("{format: onnx, dtype: q4_0}", ["quantize: int4"]),
        ("{format: onnx, quantize: half}", ["dtype: float16"]),
        ("{format: native, dtype: torch.float8_e4m3fn}", ["quantize: fp8"]),
        ("{format: gguf, dtype: Q4_K_M}", ["quantize: q4_k_m"]),
        ("{format: gguf, dtype: int8}", ["quantize: q8_0"]),
        ("{format: gguf, quantize: f16}", ["dtype: float16"]),
        ("{format: gguf, dtype: fp8}", ["{format: native, quantize: fp8}"]),
        ("{format: torch, dtype: q4_0}", ["{format: gguf, quantize: q4_0}"]),
        ("{format: fp16}", ["{format: safetensors, dtype: float16}"]),
        (
            "{format: safetensors, dtype: int4}",
            [
                "{format: native, quantize: int4}",
                "{format: onnx, quantize: int4}",
                "{format: gguf, quantize: q4_0}",
            ],
        ),
    ],
)
def test_a_precision_is_pointed_to_a_key_that_has_it(artifact, advice, tmp_path):
    options = yaml.safe_load(artifact)
    with pytest.raises(WeightsmithError) as raised:
        recipe_with(options, tmp_path)
    assert re.findall(r"(?<=`)(?:dtype|quantize): \w+|\{format.*?\}", str(raised.value)) == advice
    for written in advice:
        recipe_with({"format": options["format"]} | yaml.safe_load(written), tmp_path)


@pytest.mark.parametrize(
    ("artifact", "keys", "message"),
    [
        ({"format": "torch", "tolerance": 0.1}, {}, "Did you mean 'check.tolerance'?"),
        ({"format": "torch", "opset": 17}, {}, "unknown key for format torch. It is a key of onnx."),
        ({"format": "torch"}, {"weights": "ema"}, "Did you mean 'source.weights'?"),
        ({"format": "torch"}, {"dtype": "float16"}, "It belongs to an artifact: artifacts.NAME.dtype"),
        ({"format": "pte"}, {}, "Did you mean 'executorch'?"),
        ({"format": "tensorrt"}, {}, "`format: command` runs any other converter"),
    ],
)
def test_a_key_in_the_wrong_place_is_pointed_to_its_own(artifact, keys, message, tmp_path):
    with pytest.raises(WeightsmithError, match=re.escape(message)):
        recipe_with(artifact, tmp_path, **keys)
