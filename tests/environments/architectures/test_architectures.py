"""The transformers kind knows no architecture by name, so it is tried on many unlike ones."""

import pytest
import transformers

from tests.kinds.tiny import BOTH_SIDES, IDS, SIZES, TEXT, save, staged, tokenizer
from weightsmith.errors import CheckError

GROUPED = TEXT | {"num_key_value_heads": 1}
STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16], "embedding_size": 8}
TEXT_MODELS = {
    "RobertaForSequenceClassification": TEXT,
    "DebertaV2ForTokenClassification": TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "ModernBertForMaskedLM": TEXT | {"num_hidden_layers": 2, "local_attention": 8},
    "MPNetModel": TEXT,
    "BartForSequenceClassification": {},
    "GPT2ForSequenceClassification": {"pad_token_id": None},
    "T5EncoderModel": {},
    "GPTNeoXForCausalLM": TEXT,
    "OPTForCausalLM": IDS
    | {"hidden_size": 16, "ffn_dim": 24, "num_hidden_layers": 1, "num_attention_heads": 2},
    "BloomForCausalLM": IDS | {"hidden_size": 16, "n_layer": 1, "n_head": 2},
    "Qwen3ForCausalLM": GROUPED | {"head_dim": 4},
    "Gemma3ForCausalLM": GROUPED | {"head_dim": 4, "sliding_window": 6},
    "MixtralForCausalLM": GROUPED | {"num_local_experts": 4},
    "MarianMTModel": IDS | BOTH_SIDES | {"decoder_vocab_size": IDS["vocab_size"]},
}
OTHER_MODELS = {
    "ResNetForImageClassification": STAGES,
    "Dinov2Model": SIZES | {"image_size": 28, "patch_size": 14},
    "SwinForImageClassification": {
        "image_size": 32,
        "embed_dim": 8,
        "depths": [2],
        "num_heads": [2],
        "window_size": 4,
    },
    "HubertForSequenceClassification": SIZES | {"conv_dim": [8], "conv_stride": [320], "conv_kernel": [320]},
    "DetrForObjectDetection": BOTH_SIDES
    | {"num_queries": 3, "backbone_config": transformers.ResNetConfig(**STAGES, out_features=["stage2"])},
}


@pytest.mark.parametrize("name", [*TEXT_MODELS, *OTHER_MODELS])
def test_it_is_exported_without_a_warning(tmp_path, name):
    companions = [tokenizer()] if name in TEXT_MODELS else []
    if name.startswith("Detr"):
        companions.append(transformers.DetrImageProcessorPil())
    save(tmp_path / "hf", name, *companions, **(TEXT_MODELS | OTHER_MODELS)[name])
    assert not staged(tmp_path, {"format": "onnx", "check": {"samples": 4}}).warnings()


def test_a_recurrent_decoder_needs_to_go_without_a_cache(tmp_path):
    save(tmp_path / "hf", "MambaForCausalLM", **IDS, hidden_size=16, num_hidden_layers=1, state_size=4)
    assert "cache: false" in staged(tmp_path, {"format": "native"}).warnings()["not-run"]
    assert not staged(tmp_path, {"format": "native"}, {"cache": False}).warnings()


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
