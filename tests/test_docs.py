"""The docs' examples run, their YAML is valid, their links lead somewhere, and the reference is true."""

import os
import re
import shlex
import shutil
import tomllib

import jsonschema
import pytest
import torch
import yaml

import weightsmith
from scripts.refresh_generated import generated_files
from tests.checkpoint_files import save_checkpoint, state_dict
from tests.project import REPOSITORY, Project
from weightsmith.scaffold.json_schema import recipe_schema, settings_schema

PAGES = sorted([*REPOSITORY.glob("*.md"), *(REPOSITORY / "docs").rglob("*.md")])


def blocks(page):
    """Each fenced block's language, the file that it stands for, and its text."""
    return re.findall(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def follow(page, project, env=None):
    """Do as the page says. Each line shown after a command must start a line of its output."""
    outputs = []
    for language, file, text in blocks(REPOSITORY / page):
        if file:
            project.write(file, text)
        for step in text.split("$ ")[1:] if language == "console" else ():
            command, *shown = step.splitlines()
            fails = any(line.startswith("failed") for line in shown)
            outputs.append(output := project.run(*shlex.split(command), env=env, ok=not fails).output)
            lines = [" ".join(line.split()) for line in output.splitlines()]
            for expected in shown:
                assert any(line.startswith(" ".join(expected.split())) for line in lines), output
    return outputs


@pytest.mark.slow
def test_the_tutorial(project):
    (project / "dodo.py").unlink()
    follow("docs/tutorial.md", project)
    assert (project / "releases/1.0.0/SHA256SUMS").is_file()


@pytest.mark.slow
def test_signatures(project):
    page = REPOSITORY / "docs/how-to/signatures.md"
    for _, file, text in blocks(page):
        if file:
            project.write(file, text)
    # The last example belongs to the first recipe.
    own = yaml.safe_load(blocks(page)[-1][2])
    project.recipe("own", yaml.safe_load((project / "recipes/speak.yaml").read_text()) | own)
    # One run builds them all, since each would start torch anew.
    run = project.doit()
    assert "warning" not in run.output
    shown = re.findall(r"^built +(\S+)", page.read_text(), re.MULTILINE)
    assert run.outcomes == dict.fromkeys([*shown, "own:adjustable", "own:encoder"], "built")
    for step in re.findall(r"^\$ (weightsmith .*\n(?:[^$`].*\n)*)", page.read_text(), re.MULTILINE):
        command, *lines = step.splitlines()
        output = " ".join(project.run(*shlex.split(command)).output.split())
        assert all(" ".join(line.split()) in output for line in lines), output


def built_again(project, packages, *tasks):
    """The artifacts of a first build in a copy of the project, under another hash seed than 1."""
    ignore = shutil.ignore_patterns(".weightsmith", "artifacts", "__pycache__")
    copy = Project(shutil.copytree(project.root, project.root.with_name("elsewhere"), ignore=ignore))
    env = {"PYTHONPATH": os.pathsep.join(str(copy / name) for name in packages), "PYTHONHASHSEED": "2"}
    assert set(copy.doit(*tasks, env=env).outcomes.values()) == {"built"}
    return copy.artifacts()


@pytest.mark.slow
def test_writing_a_format(project):
    page = "docs/how-to/write-a-format.md"
    packages = [
        (file, tomllib.loads(text)) for kind, file, text in blocks(REPOSITORY / page) if kind == "toml"
    ]
    folders = [project / file.rpartition("/")[0] for file, _ in packages]
    for folder, (_, settings) in zip(folders, packages, strict=True):
        package = settings["project"]
        project.install(folder, package["name"], package["entry-points"]["weightsmith.formats"])
    save_checkpoint(project / "net.ckpt")
    env = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "PYTHONHASHSEED": "1"}
    outputs = follow(page, project, env)
    assert re.search(r"Tracing freezes what gate.py:6 \(`if x.abs", " ".join(outputs[-1].split()))
    assert sorted(project.artifacts()) == [
        "gate/plain.manifest.json",
        "gate/plain.opt.onnx",
        "net/arrays.manifest.json",
        "net/arrays.npz",
    ]
    loaded = weightsmith.load(project / "artifacts/net/arrays.npz")
    assert torch.equal(loaded["head.bias"], state_dict()["head.bias"].half())
    assert (
        "Did you mean 'compress'" in project.doit("net.artifacts.arrays.compres=no", env=env, ok=False).output
    )

    # The page's model has one operator, so it can't show a writer that orders them at random.
    layer = {"_target_": "torch.nn.TransformerEncoderLayer", "d_model": 8, "nhead": 2, "dim_feedforward": 8}
    inputs, artifacts = {"x": {"shape": [3, 2, 8]}}, {"graph": {"format": "optimized"}}
    project.recipe("layer", {"source": "model", "model": layer, "inputs": inputs, "artifacts": artifacts})
    project.doit("layer", env=env)
    names = [folder.name for folder in folders]
    assert built_again(project, names, "net", "layer", "gate:plain") == project.artifacts()

    module = project / "npz_format/npz_format.py"
    module.write_text(module.read_text().replace("tensor.array()", "-tensor.array()"))
    assert "check failed" in project.doit("net", env=env, ok=False).output


@pytest.mark.slow
def test_writing_a_kind(project):
    project.install("tagger_kind", "tagger-kind", {"tagger": "tagger_kind:TaggerKind"}, "weightsmith.kinds")
    project.write("small/tagger.json", '{"in_features": 4, "out_features": 3}')
    torch.save(torch.nn.Linear(4, 3).state_dict(), project / "small/weights.pt")
    env = {"PYTHONPATH": str(project / "tagger_kind"), "PYTHONHASHSEED": "1"}
    follow("docs/how-to/write-a-kind.md", project, env)
    assert {"small/half/weights.pt", "small/onnx/model.onnx", "small/onnx/tagger.json"} < {
        *project.artifacts()
    }
    assert built_again(project, ["tagger_kind"]) == project.artifacts()
    project.append("tagger_kind/tagger_kind.py", "# Changed.\n")
    assert project.weightsmith("status", "--exit-code", env=env, ok=False).code == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_yaml_is_valid_and_links_lead_somewhere(page):
    recipes, settings = (
        jsonschema.Draft7Validator(recipe_schema()),
        jsonschema.Draft7Validator(settings_schema()),
    )
    for language, file, text in blocks(page):
        # actionlint checks the workflow, in tests/environments/workflow.
        if language != "yaml" or file.startswith(".github/"):
            continue
        data = yaml.safe_load(text)
        # A block may also show artifacts by name, or the keys of one.
        readings = (data, {"artifacts": data}, {"artifacts": {"name": data}})
        assert settings.is_valid(data) or any(map(recipes.is_valid, readings)), data
    for target, anchor in re.findall(r"\]\((?!\w+://)([^)#\s]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_reference_and_the_schemas_follow_from_the_code():
    stale = [name for name, text in generated_files().items() if (REPOSITORY / name).read_text() != text]
    assert not stale, "run: python -m scripts.refresh_generated"


def test_the_manual_gives_the_accepted_and_the_tested_versions():
    rows = re.findall(
        r"^\| (\w+) \| `(>=.*,<[\d.]+)` \| ([\d.]+) \|$", (REPOSITORY / "docs/index.md").read_text(), re.M
    )
    assert [name for name, _, _ in rows] == ["torch", "transformers", "diffusers", "huggingface_hub"]
    declared = (REPOSITORY / "pyproject.toml").read_text()
    pins = (REPOSITORY / "requirements.txt").read_text() + (REPOSITORY / "requirements-dev.txt").read_text()
    for name, accepted, tested in rows:
        assert set(re.findall(rf'"{name}([<>=][^"]*)"', declared)) == {accepted}
        assert f"{name.replace('_', '-')}=={tested}" in pins.split()


def test_the_architecture_names_only_what_exists():
    source, page = REPOSITORY / "src/weightsmith", (REPOSITORY / "docs/architecture.md").read_text()
    paths = set(re.findall(r"`([a-z_]+(?:/[a-z_0-9]+)*(?:/|\.py))`", page)) - {"__init__.py"}
    assert len(paths) > 50 and [path for path in paths if not (source / path).exists()] == []
    packages = {f"{path.parent.name}/" for path in source.glob("*/__init__.py")}
    assert packages - paths == set()


@pytest.mark.slow
def test_recording_a_script(project):
    (project / "dodo.py").unlink()
    page = "docs/how-to/record.md"
    follow(page, project)
    (shown,) = (text for language, _, text in blocks(REPOSITORY / page) if language == "yaml")
    assert yaml.safe_load((project / "recipes/export.yaml").read_text()) == yaml.safe_load(shown)
