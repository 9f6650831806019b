"""`shard_size` and `quantize` on `format: native`. The oracles are compressed-tensors and transformers."""

import json
import os
import re

import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file

from tests.kinds.test_native import IDS, edit_json, edit_weights
from tests.kinds.tiny import SIZES, TEXT, save, staged, tokenizer
from weightsmith.checkpoints.writers.safetensors import write_safetensors
from weightsmith.engine.project.planning import plan_job
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.models.kinds.transformers.known_layers import KNOWN_CLASSES, known_layers
from weightsmith.models.kinds.transformers.linear_layers import linear_layers
from weightsmith.models.kinds.transformers.loading import PretrainedLoader
from weightsmith.tensors.tensor import ArrayTensor
from weightsmith.transforms.quantize import SCHEMES, quantize

PRESETS = {"fp8": "FP8_DYNAMIC", "int8": "W8A16", "int4": "W4A16"}
WIDE = TEXT | {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 1}
LLAMA = "LlamaForCausalLM"
UP = "model.layers.0.mlp.up_proj.weight"
CHECK = {"tolerance": 0.15, "samples": 2}
HIDE_LIBRARIES = """
    import sys
    from weightsmith.storage import libraries

    sys.modules.update(torch=None, transformers=None)
    installed = libraries.library_version
    libraries.library_version = lambda name: None if name == "compressed-tensors" else installed(name)
"""


def artifact(scheme, check=None, **keys):
    return {"format": "native", "quantize": scheme, "check": check or {"run": False}} | keys


def save_calm(root, name, **config):
    """A model whose small weights don't magnify rounding errors."""
    model = save(root / "hf", name, tokenizer(), **config)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.data *= 0.2
    model.save_pretrained(root / "hf")
    return model


def recipe(**artifacts):
    return {"source": {"path": "hf"}, "kind": "transformers", "artifacts": artifacts}


def quantization_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def compress_with_the_library(model, scheme, folder):
    """Write the model's config.json, and return its tensors."""
    groups = {"group_0": preset_name_to_scheme(PRESETS[scheme], ["Linear"])}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.data.view(*module.weight_scale.shape, -1)
            arguments = module.quantization_scheme.weights
            scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
            module.weight_scale.data, module.weight_zero_point.data = scale, zero_point
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(folder)
    return model.state_dict()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("scheme", PRESETS)
def test_the_folder_has_the_bits_of_compressed_tensors(tmp_path, scheme, dtype):
    # Rows of 384 don't fill a chunk evenly.
    model = save(tmp_path / "hf", LLAMA, **WIDE | {"hidden_size": 384, "intermediate_size": 768})
    weight = model.get_parameter(UP).data
    weight *= torch.logspace(-12, 4, len(weight))[:, None]
    weight[-1] = 0
    weight[-2, :200] = -0.0
    weight[-3] *= 1e-42
    # Ties between two rounded values, and their neighbours.
    largest = {"fp8": 448, "int8": 127.5, "int4": 7.5}[scheme]
    weight[-6:-3] = (torch.arange(384) % 64 / 4 - 8).clamp(min=-7) * torch.tensor(
        [[1], [1 + 2e-7], [1 - 1e-7]]
    )
    weight[-6:-3] = weight[-6:-3].clamp(max=7)
    weight[-6:-3, ::128] = largest
    model.to(getattr(torch, dtype)).save_pretrained(tmp_path / "hf")

    built = staged(tmp_path, artifact(scheme))
    built.check(alone=True)
    expected = compress_with_the_library(model, scheme, tmp_path)
    del expected["lm_head.weight"]
    written = load_file(built.path / "model.safetensors")
    assert sorted(written) == sorted(expected)
    for name, tensor in expected.items():
        assert (written[name].dtype, written[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(written[name].view(torch.uint8), tensor.view(torch.uint8)), name
    assert quantization_of(built.path) | {"version": ""} == quantization_of(tmp_path) | {"version": ""}


def test_each_matrix_is_read_once_and_threads_change_no_byte(tmp_path):
    class Counted(ArrayTensor):
        reads = 0

        def chunks(self):
            self.reads += 1
            return super().chunks()

    for threads in (1, 4):
        matrices = {f"{n}.weight": Counted(torch.arange(2.0**19).sin().view(-1, 256).numpy()) for n in "abc"}
        tensors = {}
        for name, matrix in matrices.items():
            tensors |= quantize(name, matrix, SCHEMES["fp8"])
        scales = {name: f"{name}_scale" for name in matrices}
        write_safetensors(tmp_path / str(threads), tensors, {}, threads, scales)
        assert [matrix.reads for matrix in matrices.values()] == [1, 1, 1]
    assert (tmp_path / "1").read_bytes() == (tmp_path / "4").read_bytes()


@pytest.mark.parametrize("name", KNOWN_CLASSES)
def test_the_table_of_layers_is_what_the_library_says(tmp_path, name):
    model_class = getattr(transformers, name)
    for is_tied in (False, True):
        config = model_class.config_class(**WIDE, architectures=[name], tie_word_embeddings=is_tied)
        config.save_pretrained(tmp_path)
        with torch.device("meta"):
            stored = {key: tuple(tensor.shape) for key, tensor in model_class(config).state_dict().items()}
        known = known_layers(config.to_dict(), stored)
        assert known.weights and known == linear_layers(PretrainedLoader(tmp_path, None, False), stored)
    assert known_layers(config.to_dict(), {f"old.{key}": shape for key, shape in stored.items()}) is None


VISION = SIZES | {"model_type": "clip_vision_model", "hidden_size": 128, "image_size": 16, "patch_size": 8}
EXPERTS = WIDE | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


@pytest.mark.parametrize(
    ("name", "config", "quantized", "ignored"),
    [
        (
            "Qwen2MoeForCausalLM",
            EXPERTS | {"shared_expert_intermediate_size": 128},
            r"model.layers.0.(self_attn|mlp.experts.\d|mlp.shared_expert).\w+_proj",
            {"lm_head", "model.layers.0.mlp.gate", "model.layers.0.mlp.shared_expert_gate"},
        ),
        (
            "LlavaForConditionalGeneration",
            {"text_config": WIDE | {"model_type": "llama"}, "vision_config": VISION},
            r"language_model.model.layers.0.*_proj",
            {"lm_head", "language_model.lm_head", "multi_modal_projector.linear_1"},
        ),
        (
            "BertForMaskedLM",
            WIDE,
            r"bert.encoder.*(query|key|value|dense)",
            {"cls.predictions.decoder", "cls.predictions.transform.dense"},
        ),
    ],
)
def test_the_library_says_which_layers_are_quantized(tmp_path, name, config, quantized, ignored):
    model = save_calm(tmp_path, name, **config)
    built = staged(tmp_path, artifact("int8", shard_size="100kB"))
    built.check()
    stored = json.loads((built.path / "model.safetensors.index.json").read_text())["weight_map"]
    modules = {key.rpartition(".")[0] for key in stored}
    packed = {module for module in modules if f"{module}.weight_packed" in stored}
    assert packed == {module for module in modules if re.fullmatch(quantized, module)}
    assert ignored <= set(quantization_of(built.path)["ignore"])
    reopened, report = type(model).from_pretrained(built.path, output_loading_info=True)
    assert not any(report.values())
    expected = model(IDS).logits
    assert 0 < (reopened(IDS).logits - expected).norm() < 0.03 * expected.norm()


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_check_runs_what_from_pretrained_gives(tmp_path, dtype):
    save_calm(tmp_path, LLAMA, **WIDE)
    built = staged(tmp_path, artifact("fp8", CHECK, dtype=dtype))
    assert built.check()["outputs"].get("computed_in", "float32") == dtype
    checked = built.materials.kind().reopen_as_stored(built.path).module(IDS).logits
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert torch.equal(checked, load(built.path)(IDS).logits)
    # This leaves the layers' inputs unrounded.
    plain = load(built.path, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
    assert (checked - plain(IDS).logits).norm() > 0.02 * checked.norm()


def test_the_tolerance_that_it_asks_for_passes(tmp_path):
    save_calm(tmp_path, "BertModel", **WIDE)
    with pytest.raises(CheckError, match="no safe default tolerance") as failure:
        staged(tmp_path, artifact("int8", {"samples": 2}, dtype="bfloat16")).check()
    tolerance = float(re.search(r"tolerance: ([\d.]+)", str(failure.value))[1])
    results = staged(tmp_path, artifact("int8", CHECK | {"tolerance": tolerance}, dtype="bfloat16")).check()
    assert tolerance == pytest.approx(1.25 * results["outputs"]["error"], rel=0.05)


def edit_tensors(suffix, change):
    def edit(state):
        return {name: change(each) if name.endswith(suffix) else each for name, each in state.items()}

    return lambda path: edit_weights(path, edit)


def edit_ignore(*names):
    def edit(path):
        edit_json(path / "config.json", quantization_config=quantization_of(path) | {"ignore": names})

    return edit


@pytest.mark.parametrize(
    ("scheme", "spoil", "message"),
    [
        ("fp8", edit_tensors("up_proj.weight_scale", lambda scale: 3 * scale), "output 'logits'"),
        ("int8", edit_tensors("_packed", lambda packed: packed.roll(1, 1)), "output 'logits'"),
        ("fp8", edit_ignore("lm_head", UP.removesuffix(".weight")), "has no use for .*up_proj.weight_scale"),
        ("fp8", edit_ignore(), "misses lm_head.weight_scale"),
    ],
)
def test_a_wrong_folder_fails_when_read_back_and_when_run(tmp_path, scheme, spoil, message):
    save_calm(tmp_path, LLAMA, **WIDE)
    built = staged(tmp_path, artifact(scheme, CHECK))
    spoil(built.path)
    with pytest.raises(CheckError, match="read back"):
        built.check(alone=True)
    # A command's folder is not read back.
    copy = f"import shutil, sys; shutil.copytree({str(built.path)!r}, sys.argv[1])"
    command = {"format": "command", "file": "copy", "run": ["python", "-c", copy, "{output}"]}
    with pytest.raises(CheckError, match=message):
        staged(tmp_path, command | {"load": "native", "check": CHECK}).check()


def test_spared_layers_take_those_that_servers_fuse_with_them(tmp_path):
    save_calm(tmp_path, LLAMA, **WIDE | {"intermediate_size": 192})
    built = staged(tmp_path, artifact("int4", CHECK | {"tolerance": 0.5}, keep_dtype=["*.k_proj.*"]))
    assert "down_proj" in built.notes()["left-in-float"]
    spared = [name.rpartition(".")[2] for name in quantization_of(built.path)["ignore"]]
    assert spared == ["lm_head", "down_proj", "k_proj", "q_proj", "v_proj"]


@pytest.mark.parametrize(
    ("name", "config", "keys", "message"),
    [
        ("GPT2LMHeadModel", {}, artifact("fp8"), "no Linear layer"),
        (LLAMA, {}, artifact("int4"), "each Linear layer is no multiple of 128"),
        (LLAMA, {}, artifact("fp8", keep_dtype=["model.*"]), "leaves no layer"),
        ("Qwen3MoeForCausalLM", EXPERTS, artifact("fp8", keep_dtype=["*.down_proj.*"]), "is an expert's"),
        ("Qwen3MoeForCausalLM", EXPERTS | {"moe_intermediate_size": 8}, artifact("int4"), "all experts must"),
        ("GptOssForCausalLM", TEXT | {"num_local_experts": 4}, artifact("fp8"), "all of a layer's experts"),
        ("T5ForConditionalGeneration", {}, artifact("fp8", CHECK), "can't generate"),
        ("T5ForConditionalGeneration", {"d_model": 128}, artifact("int8", CHECK), "with packed weights"),
    ],
)
def test_what_a_loader_would_get_wrong_is_refused(tmp_path, name, config, keys, message):
    save(tmp_path / "hf", name, tokenizer(), **config)
    with pytest.raises(WeightsmithError, match=message):
        staged(tmp_path, keys).check()


def test_an_architecture_is_refused_unwritten_if_transformers_loads_no_quantized_folder(tmp_path):
    model = save(tmp_path / "hf", "Dinov2Model", **SIZES | {"image_size": 16, "patch_size": 8})
    with pytest.raises(WeightsmithError, match="can't load a quantized Dinov2Model"):
        staged(tmp_path, artifact("fp8"))
    compress_with_the_library(model, "fp8", tmp_path / "hf")
    with pytest.raises(ValueError, match="one to many"):
        transformers.AutoModel.from_pretrained(tmp_path / "hf")


def test_a_layer_that_transformers_splits_whole_stays_unquantized(tmp_path):
    save_calm(tmp_path, "NomicBertModel", **TEXT)
    built = staged(tmp_path, artifact("fp8", CHECK))
    assert built.check()["outputs"]["error"] < 0.15
    assert any(name.endswith("Wqkv") for name in quantization_of(built.path)["ignore"])


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_weights_that_are_not_finite_are_refused(tmp_path, value):
    save(tmp_path / "hf", LLAMA)
    edit_weights(tmp_path / "hf", lambda state: state | {UP: state[UP].fill_diagonal_(value)})
    with pytest.raises(WeightsmithError, match=f"'{UP}' holds NaN or infinity"):
        staged(tmp_path, artifact("fp8"))


def test_quantized_weights_are_no_start_for_another_artifact(tmp_path):
    save(tmp_path / "hf", LLAMA)
    artifacts = {
        "fp8": artifact("fp8"),
        "child": {"format": "safetensors", "from": "fp8", "check": {"run": False}},
    }
    with pytest.raises(WeightsmithError, match="'fp8' is quantized"):
        staged(tmp_path, None, name="child", artifacts=artifacts)
    with pytest.raises(WeightsmithError, match="quantized already"):
        staged(tmp_path, artifact("fp8"), source={"path": "staged/fp8/fp8"})
    folded = staged(tmp_path, artifact("fp8"), source={"path": "staged/fp8/fp8", "fold": ["scales"]})
    assert folded.details["quantization"]["layers"] == 7


@pytest.mark.parametrize("keys", [{"quantize": "fp8"}, {"shard_size": "1GB"}])
def test_other_kinds_refuse_the_keys(tmp_path, keys):
    with pytest.raises(WeightsmithError, match="the loader of kind timm takes no such files"):
        staged(tmp_path, {"format": "native"} | keys, {"name": "timm"})


def test_only_the_checks_need_compressed_tensors(project):
    save_calm(project.root, LLAMA, **WIDE)
    project.recipe("m", recipe(fp8=artifact("fp8"), checked=artifact("fp8", CHECK)))
    project.write("site/sitecustomize.py", HIDE_LIBRARIES)
    path = os.pathsep.join([str(project / "site"), os.environ.get("PYTHONPATH", "")])
    run = project.doit("--continue", env={"PYTHONPATH": path}, ok=False)
    assert run.outcomes == {"m:fp8": "built", "m:checked": "failed"}
    assert "pip install 'compressed-tensors'" in run.output


@pytest.mark.slow
def test_doit_asks_the_library_in_another_process(project):
    save(project / "hf", "Qwen3MoeForCausalLM", **EXPERTS)
    project.recipe("m", recipe(out=artifact("int4")))
    project.doit()
    for file in staged(project.root, artifact("int4")).path.iterdir():
        assert file.read_bytes() == (project / "artifacts/m/out" / file.name).read_bytes()


def test_the_version_of_compressed_tensors_is_a_fact_of_the_checks(tmp_path):
    save_calm(tmp_path, LLAMA)
    plan = plan_job(staged(tmp_path, artifact("fp8", CHECK)).job)
    assert "library:compressed-tensors" in plan.check_tools.keys() - plan.build_tools.keys()


@pytest.mark.slow
def test_tune_finds_the_smallest_scheme_that_passes(project):
    save_calm(project.root, "BertModel", **WIDE)
    project.recipe("m", recipe(small={"format": "native", "check": {"tolerance": 0.025, "samples": 4}}))
    assert "m.artifacts.small.quantize=fp8" in project.weightsmith("tune", "m:small", "--for", "size").output
