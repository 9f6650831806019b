"""The pictures and sounds that a model is checked on when its recipe has no samples."""

import json
import zlib

import numpy as np
import pytest
import torch
import transformers

from tests.kinds.tiny import save, staged, tokenizer
from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.pictures import PICTURES, picture
from weightsmith.models.kinds.sounds import SOUNDS, sound

HALF = {"format": "native", "dtype": "float16"}
VIT = {"size": {"height": 16, "width": 16}, "image_mean": [0.1, 0.5, 0.9]}


def batches_of(built):
    return built.materials.model().inputs.batches


def test_they_are_the_same_on_every_machine():
    """They calibrate, so a change here changes the bytes of users' artifacts."""
    assert zlib.crc32(b"".join(picture(name).tobytes() for name in PICTURES)) == 3110444284
    assert zlib.crc32(b"".join(sound(name, 16_000).astype("<i2").tobytes() for name in SOUNDS)) == 1989485076


def test_they_reach_both_ends_of_the_range():
    assert picture("night").mean() < 16 and picture("snow").mean() > 240
    peaks = [np.abs(sound(name, 8_000)).max() for name in ("silence", "quiet voice", "shout")]
    assert peaks == [0, 66, 32767]


def test_pictures_go_through_the_models_processor(tmp_path):
    processor = transformers.ViTImageProcessorPil(**VIT)
    save(tmp_path / "hf", "ViTForImageClassification", processor)
    built = staged(tmp_path, HALF)
    assert built.check()["outputs"]["samples"] == len(PICTURES)
    assert batches_of(built).is_synthetic
    expected = processor([picture(name) for name in PICTURES[:2]], return_tensors="pt").pixel_values
    torch.testing.assert_close(built.materials.model().example().inputs["pixel_values"], expected)


def test_an_overflow_that_noise_hides_is_found(tmp_path):
    model = save(tmp_path / "hf", "ViTForImageClassification")
    # It sums the 192 values of a patch, and their signs agree only in an even area.
    model.vit.embeddings.patch_embeddings.projection.weight.data[0] = 400
    model.save_pretrained(tmp_path / "hf")
    assert model.half()(torch.ones(1, 3, 16, 16).half()).logits.isnan().all()
    with pytest.raises(WeightsmithError, match="float16"):
        staged(tmp_path, HALF).check()


def test_a_processor_that_cannot_be_loaded_is_needed_only_for_its_size(tmp_path):
    save(tmp_path / "hf", "ViTForImageClassification")
    file, settings = tmp_path / "hf/preprocessor_config.json", {"image_processor_type": "Unknown"}
    # Without this, the library would take the processor that goes with the architecture.
    file.write_text(json.dumps(settings | VIT | {"auto_map": {"AutoImageProcessor": "own.Processor"}}))
    pixels = batches_of(staged(tmp_path, HALF)).make(range(8), {"pixel_values": (8, 3, 16, 16)})
    assert (pixels["pixel_values"].min(), pixels["pixel_values"].max()) == (-1, 1)


def test_they_fill_any_size(tmp_path):
    processor = transformers.YolosImageProcessorPil(size={"shortest_edge": 48, "longest_edge": 96})
    save(tmp_path / "pictures/hf", "YolosForObjectDetection", processor)
    made = batches_of(staged(tmp_path / "pictures", HALF)).make([0, 2], {"pixel_values": (2, 3, 160, 200)})
    assert made["pixel_values"].all()
    save(tmp_path / "sounds/hf", "Wav2Vec2ForCTC")
    made = batches_of(staged(tmp_path / "sounds", HALF)).make([0], {"input_values": (1, 160_000)})
    assert made["input_values"][0, -16_000:].std() > 0.01


def test_a_detector_gets_white_and_black_areas_but_no_blank_picture(tmp_path):
    save(tmp_path / "hf", "YolosForObjectDetection")
    batches = batches_of(staged(tmp_path, HALF))
    pixels = batches.make(range(batches.count), {"pixel_values": (batches.count, 3, 32, 32)})["pixel_values"]
    assert (pixels.flatten(1).std(1) > 0.2).all()
    assert (pixels > 0.75).flatten(1).float().mean(1).max() > 0.5 and pixels.min() == -1


def test_silence_is_compared_unless_the_source_has_no_answer_to_it(tmp_path, monkeypatch):
    save(tmp_path / "hf", "Wav2Vec2ForCTC", transformers.Wav2Vec2FeatureExtractor())
    assert staged(tmp_path, HALF).check()["outputs"]["samples"] == len(SOUNDS)
    forward = transformers.Wav2Vec2ForCTC.forward

    def normalising(self, input_values, **others):
        return forward(self, input_values / input_values.std(1, keepdim=True), **others)

    monkeypatch.setattr(transformers.Wav2Vec2ForCTC, "forward", normalising)
    assert staged(tmp_path, HALF).check()["outputs"]["samples"] == len(SOUNDS) - 1


def test_a_speech_model_without_its_extractor_gets_spectrograms(tmp_path):
    save(tmp_path / "hf", "WhisperForConditionalGeneration")
    built = staged(tmp_path, {"format": "native"})
    assert built.materials.for_graph("decoder_model_merged").model().inputs.batches.is_synthetic
    features = built.materials.for_graph("encoder_model").model().example().inputs["input_features"]
    assert features.abs().max() < 2 and features.std() > 0.1


@pytest.mark.parametrize(
    ("name", "labels"), [("ViTForImageClassification", "folders"), ("BertForSequenceClassification", "label")]
)
def test_they_have_no_labels(tmp_path, name, labels):
    save(tmp_path / "hf", name, tokenizer())
    with pytest.raises(WeightsmithError, match="the built-in ones have no classes"):
        staged(tmp_path, HALF | {"check": {"accuracy_drop": 0}}, labels=labels).check()
