"""The transformers kind with other formats and options. consumers/test_sweep.py has many architectures."""

import pytest

from tests.kinds.tiny import save, staged, tokenizer
from weightsmith.errors import CheckError


def test_a_classifying_decoder_without_padding_takes_one_text(tmp_path):
    save(tmp_path / "hf", "GPT2ForSequenceClassification", tokenizer(), pad_token_id=None)
    assert not staged(tmp_path, {"format": "onnx", "check": {"samples": 4}}).warnings()


def test_seq2seq_with_torch_export_needs_separate_decoders(tmp_path):
    save(tmp_path / "hf", "BartForConditionalGeneration", tokenizer())
    artifact = {"format": "pt2", "check": {"samples": 2}}
    with pytest.raises(CheckError, match="merged: false"):
        staged(tmp_path, artifact | {"file": "merged"})
    assert not staged(tmp_path, artifact, {"merged": False}).warnings()


def test_a_float16_decoder(tmp_path):
    save(tmp_path / "hf", "LlamaForCausalLM", tokenizer())
    assert not staged(tmp_path, {"format": "onnx", "dtype": "float16"}).warnings()


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "LlamaForCausalLM"])
@pytest.mark.parametrize("runtime", ["pt2", "torchscript"])
def test_other_runtimes(tmp_path, name, runtime):
    save(tmp_path / "hf", name, tokenizer())
    built = staged(tmp_path, {"format": runtime, "check": {"samples": 4}})
    assert not built.warnings()
    assert {f"model.{runtime}", "tokenizer.json"} < {file.name for file in built.path.iterdir()}


LOAD = """
import onnxruntime

def load(path):
    session = onnxruntime.InferenceSession(path / "model.onnx")
    return lambda pixel_values: session.run(None, {"pixel_values": pixel_values.numpy()})
"""


def test_a_command_made_from_the_folder_is_checked_with_the_kinds_inputs(project):
    save(project / "hf", "ViTModel")
    project.write("engine.py", LOAD)
    run = ["python", "-c", "import shutil, sys; shutil.copytree(*sys.argv[1:])", "{input}", "{output}"]
    copy = {"format": "command", "from": "onnx", "file": "copy", "run": run, "load": "engine.load"}
    artifacts = {"onnx": {"format": "onnx"}, "copy": copy}
    project.recipe("net", {"source": {"path": "hf"}, "kind": "transformers", "artifacts": artifacts})
    project.doit()
    assert project.manifest("net:copy")["checks"]["outputs"]["error"] < 1e-5
