import pytest

import weightsmith
from weightsmith.formats.old_options import upgrade_options


@pytest.mark.parametrize(
    ("version", "recorded", "expected", "is_removed"),
    [
        ("0.1.0", {"quantize": None}, {"quantize": None}, False),
        ("0.1.0", {"quantize": "static"}, {"quantize": "static", "activations": "int8"}, False),
        ("0.1.0", {"quantize": "dynamic"}, {"quantize": "dynamic"}, True),
        ("0.2.0", {"quantize": "static", "quantizer": None}, {"quantize": "static"}, False),
        ("0.2.0", {"quantize": "dynamic", "quantizer": None}, {"quantize": "dynamic"}, False),
        ("0.2.0", {"quantize": "dynamic", "quantizer": "weightsmith"}, {"quantize": "dynamic"}, False),
        ("0.2.0", {"quantize": "dynamic", "quantizer": "onnxruntime"}, {"quantize": "dynamic"}, True),
        ("0.10.0", {"quantize": "dynamic"}, {"quantize": "dynamic"}, False),
    ],
)
def test_quantization_is_upgraded_by_the_version_that_recorded_it(version, recorded, expected, is_removed):
    upgraded = upgrade_options({"format": "onnx"} | recorded, version)
    assert upgraded.options == {"format": "onnx"} | expected
    assert (upgraded.removed_feature is not None) == is_removed


def test_another_formats_keys_of_the_same_names_are_left_alone():
    recorded = {"format": "plugin", "quantize": "dynamic", "quantizer": "onnxruntime"}
    assert upgrade_options(recorded, "0.1.0") == (recorded, None)


def test_a_release_that_left_the_header_out_or_would_now_fail_is_rebuilt_as_it_was():
    recorded = {"format": "safetensors", "metadata": {"a": "b"}, "check": {"accept": ["outlier"]}}
    options = upgrade_options(recorded, "0.4.0").options
    assert options["drop_metadata"] == ["*"]
    assert {"outlier", "masks-not-applied", "state-left-out"} <= set(options["check"]["accept"])
    assert "drop_metadata" not in upgrade_options(recorded | {"metadata": "keep"}, "0.4.0").options
    present = recorded | {"drop_metadata": []}
    assert upgrade_options(present, weightsmith.__version__).options == present


def test_a_folder_from_before_shards_is_rebuilt_as_one_file():
    recorded = {"format": "native"}
    assert upgrade_options(recorded, "0.6.0", "transformers").options["shard_size"] > 10**13
    assert upgrade_options(recorded, "0.6.0", "timm").options == recorded
    assert (
        upgrade_options(recorded | {"shard_size": None}, "0.6.0", "transformers").options["shard_size"]
        is None
    )
