"""Models that see or hear: their folders are checked with pictures or sounds, and no graph lacks a tower."""

import json
from functools import partial

import onnxruntime
import pytest
import torch
import transformers
from PIL import Image

from tests.kinds import families
from tests.kinds.test_tasks import TEXTS, assert_same, input_names, run
from tests.kinds.tiny import staged
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.models.kinds.transformers.multimodal import PICTURES

FEW = {"samples": 2, "steps": 1}
HALF = {"format": "native", "dtype": "float16", "check": FEW}
ONNX = {"format": "onnx", "check": FEW}
pytestmark = pytest.mark.slow


def change_config(folder, part, **values):
    """Damage that reading the tensors back doesn't show."""
    file = folder / "config.json"
    config = json.loads(file.read_text())
    (config[part] if part else config).update(values)
    file.write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("family", "part", "damage"),
    [
        (families.llava, "", {"projector_hidden_act": "tanh"}),
        (families.qwen2_vl, "vision_config", {"hidden_act": "tanh"}),
        (families.blip, "vision_config", {"layer_norm_eps": 10.0}),
        (partial(families.qwen2_audio, has_processor=False), "audio_config", {"activation_function": "tanh"}),
    ],
)
def test_a_damaged_tower_or_projector_fails(tmp_path, family, part, damage):
    family(tmp_path / "hf")
    built = staged(tmp_path, HALF)
    assert not built.warnings()
    change_config(built.path, part, **damage)
    with pytest.raises(CheckError, match="relative L2 error"):
        built.check(alone=True)


def test_a_tower_that_overflows_in_half_fails_also_beside_a_graph_of_text(tmp_path):
    model = families.llava(tmp_path / "hf", has_processor=False)
    model.model.multi_modal_projector.linear_1.weight.data *= 6e4
    model.model.multi_modal_projector.linear_2.weight.data /= 6e4
    model.save_pretrained(tmp_path / "hf")
    failures = staged(tmp_path, HALF, {"task": "text-generation"}).failures()
    assert "in graph 'pictures'" in failures["half-overflow"]


def test_the_recipes_pictures_go_in_as_the_processor_puts_them(tmp_path):
    families.gemma3(tmp_path / "hf")
    Image.new("RGB", (50, 40), "red").save(tmp_path / "red.png")
    built = staged(tmp_path, HALF, samples={"images": "*.png"})
    (graph,) = (each for each in built.artifact.graphs if each.name == PICTURES.name)
    inputs = graph.materials.model().example().inputs
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "hf")
    expected = processor(text="<start>", images=Image.open(tmp_path / "red.png"), return_tensors="pt")
    torch.testing.assert_close(inputs["pixel_values"], expected["pixel_values"])
    assert inputs["token_type_ids"].sum() == expected["token_type_ids"].sum() > 0


def test_a_model_that_ignores_its_pictures_is_not_called_checked(tmp_path, monkeypatch):
    families.llava(tmp_path / "hf")
    forward = transformers.LlavaModel.forward
    monkeypatch.setattr(
        transformers.LlavaModel, "forward", lambda self, pixel_values=None, **others: forward(self, **others)
    )
    assert "can't be given pictures" in staged(tmp_path, HALF).warnings()["not-run"]


def test_a_graph_without_the_tower_must_be_asked_for(tmp_path):
    model = families.llava(tmp_path / "hf")
    with pytest.raises(WeightsmithError, match=r"no vision part.*task: text-generation"):
        staged(tmp_path, ONNX)
    with pytest.raises(WeightsmithError, match="no vision part"):
        staged(tmp_path, ONNX | {"inputs": {"position_ids": None}})
    built = staged(tmp_path, ONNX, {"task": "text-generation", "cache": False})
    assert [file.name for file in built.path.glob("*.onnx")] == ["model.onnx"]
    ids = torch.tensor([[1, 20, 30, 40]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": torch.arange(4)[None]}
    assert_same(run(built.path / "model.onnx", **inputs), model(**inputs))


def test_a_decoder_that_reads_its_prompt_both_ways_has_no_graph_of_text(tmp_path):
    families.paligemma(tmp_path / "hf")
    with pytest.raises(WeightsmithError, match="in both directions"):
        staged(tmp_path, ONNX, {"task": "text-generation"})


def test_two_towers_take_batches_of_their_own_sizes(tmp_path):
    model = families.siglip(tmp_path / "hf")
    built = staged(tmp_path, ONNX)
    assert not built.warnings()
    # Its tokenizer gives no mask, so no consumer would pass one.
    assert input_names(built.path / "model.onnx") == ["input_ids", "pixel_values"]
    inputs = transformers.AutoTokenizer.from_pretrained(built.path)(TEXTS, padding=True, return_tensors="pt")
    inputs["pixel_values"] = torch.randn(5, 3, 32, 32)
    names = ["logits_per_image", "logits_per_text", "text_embeds", "image_embeds"]
    session = onnxruntime.InferenceSession(built.path / "model.onnx")
    found = session.run(names, {name: tensor.numpy() for name, tensor in inputs.items()})
    assert_same(dict(zip(names, found, strict=True)), model(**inputs))


@pytest.mark.parametrize("tower", ["text_config", "vision_config"])
def test_each_of_two_towers_is_run(tmp_path, tower):
    families.clip(tmp_path / "hf")
    built = staged(tmp_path, HALF)
    change_config(built.path, tower, hidden_act="tanh")
    with pytest.raises(CheckError, match="relative L2 error"):
        built.check()


def test_a_recipe_may_call_one_tower(tmp_path):
    families.clip(tmp_path / "hf")
    inputs = {"pixel_values": {"shape": ["batch", 3, 32, 32]}}
    outputs = {"embedding": {"at": "pooler_output"}}
    built = staged(tmp_path, ONNX, call="get_image_features", inputs=inputs, outputs=outputs)
    assert built.check()["outputs"]["synthetic"]


def test_segmentation_agrees_on_each_pixels_class(tmp_path):
    families.segformer(tmp_path / "hf")
    built = staged(tmp_path, ONNX | {"check": {"top1": 1.0}})
    assert built.check()["top1"]["agreement"] == 1
    assert built.artifact.job.spec.graphs["model"].outputs["logits"].class_axis == 1
