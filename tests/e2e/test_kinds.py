"""From a Trainer's checkpoint to a release, with no Python."""

import json
import shutil

import pytest
import yaml

from tests.kinds.tiny import save, tokenizer


@pytest.mark.slow
def test_init_build_and_release(project):
    (project / "dodo.py").unlink()
    folder = project / "run/checkpoint-500"
    save(folder, "BertForSequenceClassification")
    tokenizer().save_pretrained(project / "run")
    for name in ("optimizer.pt", "training_args.bin", "trainer_state.json"):
        (folder / name).write_text("first")
    project.weightsmith("init", "run/checkpoint-500")
    text = (project / "recipes/checkpoint-500.yaml").read_text()
    assert len(text.splitlines()) <= 10
    assert yaml.safe_load(text)["kind"] == {"name": "transformers", "files": ["run"]}
    project.write("texts.txt", "One.\nAnd two.\nAnd then three.\n")
    project.append("recipes/checkpoint-500.yaml", "samples: {text: texts.txt}\ndims: {sequence_length: 9}\n")

    run = project.doit(env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert run.outcomes == {"checkpoint-500:half": "built", "checkpoint-500:onnx": "built"}
    assert run.output.count("3 real samples") == 2
    assert "\nwarning" not in run.output
    # Workers write to their logs, so these are the imports of doit's own process.
    assert not {"torch", "transformers"} & {
        line.rpartition("|")[2].strip() for line in run.output.splitlines()
    }

    def stale(*overrides):
        rows = json.loads(project.weightsmith("status", "--json", *overrides).output)
        return {row["task"].partition(":")[2]: (row["action"], row["reason"]) for row in rows if row["stale"]}

    (folder / "trainer_state.json").write_text("second")
    assert stale() == {}
    added = project.write("run/checkpoint-500/generation_config.json", "{}")
    assert [reason for _, reason in stale().values()] == ["generation_config.json changed"] * 2
    added.unlink()
    assert stale("checkpoint-500.artifacts.onnx.inputs={token_type_ids: null}").keys() == {"onnx"}
    project.append("texts.txt", "Four.\n")
    assert stale() == {"half": ("check", "texts.txt changed"), "onnx": ("build", "texts.txt changed")}
    project.write("texts.txt", "One.\nAnd two.\nAnd then three.\n")

    assert not project.doit("release", "release.version=1.0.0").outcomes
    release = json.loads((project / "releases/1.0.0/manifest.json").read_text())
    inputs = release["models"]["checkpoint-500"]["inputs"]
    assert {"run/tokenizer.json", "run/checkpoint-500/config.json"} < {f["path"] for f in inputs["sources"]}
    assert [file["path"] for file in inputs["data"]] == ["texts.txt"]
    copy = shutil.copytree(project.root, project.root.with_name("elsewhere"))
    project.weightsmith("reproduce", "releases/1.0.0", cwd=copy)


@pytest.mark.slow
def test_a_variant_gives_later_artifacts_no_dependency_on_its_base(project):
    save(project / "hf", "BertForSequenceClassification", tokenizer())
    artifacts = {
        "onnx": {"format": "onnx"},
        "half": {"format": "onnx", "from": "onnx", "dtype": "float16"},
        "other": {"format": "onnx", "opset": 17},
    }
    project.recipe("net", {"source": {"path": "hf"}, "kind": "transformers", "artifacts": artifacts})
    assert "its code reads" not in project.doit().output
    project.doit("clean", "net:onnx")
    assert project.doit("net:other").outcomes == {}


@pytest.mark.slow
def test_a_folder_that_is_only_checked_again_is_no_input_of_the_next_artifact(project):
    save(project / "hf", "BertForSequenceClassification", tokenizer())
    artifacts = {"half": {"format": "native", "dtype": "float16"}, "onnx": {"format": "onnx"}}
    project.recipe("net", {"source": {"path": "hf"}, "kind": "transformers", "artifacts": artifacts})
    project.doit("net:half")
    run = project.doit("net.artifacts.half.check.tolerance=0.05")
    assert run.outcomes == {"net:half": "checked", "net:onnx": "built"}
    assert ".staging" not in run.output
    state = [file.read_bytes() for file in (project / ".weightsmith").rglob("*") if file.is_file()]
    assert not any(b".staging" in data for data in state)
