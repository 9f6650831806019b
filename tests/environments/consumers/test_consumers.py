"""Optimum and transformers.js open what `init` and `doit` make, and answer as transformers does."""

import shutil

import pytest
import yaml

from tests.environments.consumers.asking import ask, difference
from tests.kinds.tiny import save, tokenizer
from tests.project import Project

# By task: the class, and the files that transformers.js reads.
MODELS = {
    "embeddings": ("BertModel", ["model"]),
    "text classification": ("BertForSequenceClassification", []),
    "causal language": ("GPT2LMHeadModel", ["model"]),
    "seq2seq": ("T5ForConditionalGeneration", ["encoder_model", "decoder_model_merged"]),
}


def build(root, task):
    name, graphs = MODELS[task]
    project = Project(root)
    # Optimum takes T5's d_kv to be its width divided by its heads.
    sizes = {"GP": {"n_positions": 80}, "T5": {"d_kv": 8}, "Be": {"max_position_embeddings": 80}}
    save(project / "model", name, tokenizer(), **sizes[name[:2]])
    project.weightsmith("init", "model")
    recipe = yaml.safe_load((project / "recipes/model.yaml").read_text())
    files = {f"onnx/{graph}.onnx": f"onnx/{graph}.onnx" for graph in graphs} | {".": "onnx/*.json"}
    recipe["artifacts"]["web"] = {"format": "bundle", "files": files}
    project.recipe("model", recipe)
    project.doit("model:web")
    return project / "artifacts/model"


@pytest.mark.parametrize("task", MODELS)
def test_the_consumers_answer_as_transformers_does(tmp_path, task):
    built = build(tmp_path, task)
    folders = [("transformers", tmp_path / "model"), ("Optimum", built / "onnx")]
    folders += [("transformers.js", built / "web")] if MODELS[task][1] else []
    if task == "embeddings":
        save(
            shutil.copytree(tmp_path / "model", tmp_path / "other"),
            "BertModel",
            seed=1,
            max_position_embeddings=80,
        )
        folders.append(("transformers", tmp_path / "other"))
    expected, *answers = ask([{"library": library, "task": task, "folder": at} for library, at in folders])
    for (library, folder), found in zip(folders[1:], answers, strict=True):
        assert "failure" not in found, (library, str(found["failure"]))
        error, has_same_tokens = difference(found, expected)
        assert (error < 1e-4 and has_same_tokens) == (folder.name != "other"), (library, error)
