"""`kind: diffusers`, held to diffusers' own loaders."""

import json
import shutil

import diffusers
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

import weightsmith
from tests.kinds import pipelines
from tests.release.cards import run_staged
from tests.staging import Staged
from weightsmith.cli.main import main
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.inspection.inspect import inspect
from weightsmith.models.kinds.diffusers import graphs, internals, single_file
from weightsmith.models.streaming.tensor import StreamedTensor
from weightsmith.models.torch_interop import from_state_dict, to_torch
from weightsmith.transforms.conversion import convert

HALF = {"format": "native", "dtype": "float16"}
NOT_RUN = {"format": "native", "check": {"run": False}}
VAE_FILE = "vae/diffusion_pytorch_model.safetensors"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    pipelines.stable_diffusion().save_pretrained(folder)
    return folder


@pytest.fixture
def sd(tmp_path, saved):
    return shutil.copytree(saved, tmp_path / "sd")


def staged(root, artifact, source="sd", **kind):
    source = {"path": source} if isinstance(source, str) else source
    recipe = {"source": source, "kind": {"name": "diffusers"} | kind, "artifacts": {"out": artifact}}
    return Staged(root, recipe)


def picture(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(7)
    sizes = {"height": 16, "width": 24}
    return pipeline("a lighthouse", num_inference_steps=2, generator=generator, output_type="pt", **sizes)[0]


def opened(folder, **arguments):
    return diffusers.DiffusionPipeline.from_pretrained(folder, **arguments)


def edit_json(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def dtypes(file):
    return {tensor.dtype for tensor in load_file(file).values()}


def make_vae_overflow(folder):
    """Its norms take the factor out again, so that only the activations are large."""
    state = load_file(folder / VAE_FILE)
    for name in ("post_quant_conv.weight", "decoder.conv_in.weight"):
        state[name] *= 2000
    save_file(state, folder / VAE_FILE)


@slow
@pytest.mark.parametrize("make", [pipelines.sdxl, pipelines.flux])
def test_a_half_pipeline_loads_as_a_variant_and_draws_the_same_picture(tmp_path, make):
    source = make()
    source.save_pretrained(tmp_path / "sd")
    built = staged(tmp_path, HALF | {"variant": "fp16", "shard_size": "40kB"})
    results = built.check()
    assert results["outputs"]["computed_in"] == "float16" and not results.keys() & {"warnings", "notes"}
    assert all(dtypes(file) == {torch.float16} for file in built.path.glob("*/*.safetensors"))
    assert list(built.path.glob("*/*.safetensors.index.fp16.json"))
    # Asked for no type, the libraries must still agree on one.
    assert (picture(opened(built.path, variant="fp16")) - picture(opened(tmp_path / "sd"))).abs().max() < 0.02


@slow
def test_a_component_that_overflows_stays_in_float32(tmp_path, sd):
    make_vae_overflow(sd)
    edit_json(sd / "vae/config.json", force_upcast=False)
    assert not picture(opened(sd, dtype=torch.float16)).isfinite().all()
    built = staged(tmp_path, HALF)
    assert built.notes()["kept-in-float32"].startswith("vae would overflow")
    assert dtypes(built.path / VAE_FILE) == {torch.float32}
    assert dtypes(built.path / "unet/diffusion_pytorch_model.safetensors") == {torch.float16}
    assert json.loads((built.path / "vae/config.json").read_text())["force_upcast"] is True
    assert (picture(opened(built.path)) - picture(opened(sd))).abs().max() < 0.02
    assert "vae in float32" in built.format.summary(built.details)
    assert built.check(alone=True)["outputs"]["error"] < 0.02


@slow
def test_the_check_runs_the_autoencoders_encoder_too(tmp_path, sd):
    with pytest.raises(CheckError, match="'encoded'"):
        staged(tmp_path, {"format": "native", "drop": ["vae.encoder.conv_in.bias"]}).check()


def test_a_folder_with_another_scheduler_fails(tmp_path, sd):
    built = staged(tmp_path, NOT_RUN)
    edit_json(built.path / "scheduler/scheduler_config.json", prediction_type="v_prediction")
    with pytest.raises(CheckError, match=r"scheduler_config\.json is not the source's"):
        built.check()


def test_a_variant_is_read_where_a_component_has_it(tmp_path, sd):
    other = pipelines.stable_diffusion(seed=1)
    other.unet.save_pretrained(sd / "unet", variant="ema", max_shard_size="40kB")
    built = staged(tmp_path, NOT_RUN, {"path": "sd", "variant": "ema"})
    expected, found = opened(sd, variant="ema"), opened(built.path)
    assert torch.equal(found.unet.conv_in.weight, other.unet.conv_in.weight)
    assert torch.equal(picture(found), picture(expected))
    with pytest.raises(WeightsmithError, match="no weights of the variant 'fp16'"):
        staged(tmp_path, NOT_RUN, {"path": "sd", "variant": "fp16"})


@slow
@pytest.mark.parametrize("make", [pipelines.stable_diffusion, pipelines.sdxl])
def test_a_single_file_gives_the_pipeline_that_from_single_file_makes(tmp_path, make):
    source = make()
    # The configuration comes with other weights, which must not be taken.
    make(seed=1).save_pretrained(tmp_path / "base")
    (tmp_path / "files").mkdir()
    save_file(
        pipelines.original_layout(source) | {"betas": torch.ones(3)}, tmp_path / "files/one.safetensors"
    )
    built = staged(tmp_path, {"format": "native"}, "files/one.safetensors", files="base")
    assert list(built.notes()) == ["unused-tensors"]
    theirs = type(source).from_single_file(
        str(tmp_path / "files/one.safetensors"), config=str(tmp_path / "base")
    )
    ours = opened(built.path)
    for name in built.details["components"]:
        torch.testing.assert_close(
            getattr(ours, name).state_dict(), getattr(theirs, name).state_dict(), rtol=0, atol=0
        )
    torch.testing.assert_close(picture(ours), picture(source), rtol=0, atol=1e-4)


def test_a_single_file_of_another_model_is_refused(tmp_path, sd):
    state = pipelines.original_layout(pipelines.stable_diffusion())
    save_file(
        {name: each for name, each in state.items() if "middle_block.1" not in name},
        tmp_path / "one.safetensors",
    )
    with pytest.raises(WeightsmithError, match=r"mid_block\.attentions.* of unet"):
        staged(tmp_path, NOT_RUN, "one.safetensors", files="sd")
    with pytest.raises(WeightsmithError, match="files: FOLDER"):
        staged(tmp_path, NOT_RUN, "one.safetensors")


@pytest.mark.parametrize(
    "entries", [{"scheduler": ["planted", "Scheduler"]}, {"_class_name": ["planted", "Pipeline"]}]
)
def test_code_that_comes_with_a_pipeline_is_not_run(tmp_path, sd, entries):
    for file in ("planted.py", "scheduler/planted.py"):
        (sd / file).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(sd / "model_index.json", **entries)
    with pytest.raises(WeightsmithError, match="runs no code"):
        staged(tmp_path, HALF)
    assert not (tmp_path / "ran").exists()


def test_a_component_without_its_weights_is_refused(tmp_path, sd):
    (sd / VAE_FILE).unlink()
    with pytest.raises(WeightsmithError, match="needs vae, for which there are no weights"):
        staged(tmp_path, HALF)
    with pytest.raises(WeightsmithError, match="no weights for vae"):
        staged(tmp_path, NOT_RUN)
    shutil.rmtree(sd / "tokenizer")
    with pytest.raises(WeightsmithError, match="configuration is missing: tokenizer/"):
        staged(tmp_path, NOT_RUN)


@slow
def test_a_folder_has_neither_its_authors_paths_nor_a_safety_checker_that_was_removed(tmp_path, sd):
    checker = ["stable_diffusion", "StableDiffusionSafetyChecker"]
    edit_json(sd / "model_index.json", _name_or_path="/home/me/run", safety_checker=checker)
    edit_json(sd / "unet/config.json", _name_or_path="/home/me/run/unet")
    (sd / "README.md").write_text("---\nlicense: mit\ninference: true\n---\n")
    built = staged(tmp_path, {"format": "native"})
    assert (built.path / "README.md").read_text().startswith("---\nlicense: mit\n---\n")
    assert not any("/home/me" in file.read_text() for file in built.path.rglob("*.json"))
    assert run_staged(built)["pipeline"].safety_checker is None and not built.warnings()


@slow
def test_a_safety_checker_is_halved_or_dropped_and_no_graph_hides_its_absence(tmp_path):
    pipeline = pipelines.stable_diffusion()
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(
        text_config=tower, vision_config=tower | {"image_size": 16, "patch_size": 8}
    )
    pipeline.register_modules(
        safety_checker=diffusers.pipelines.stable_diffusion.StableDiffusionSafetyChecker(config),
        feature_extractor=transformers.CLIPImageProcessorPil(size=16, crop_size=16),
    )
    pipeline.save_pretrained(tmp_path / "sd")
    half = staged(tmp_path, HALF)
    assert not half.warnings() and opened(half.path).safety_checker is not None
    without = staged(tmp_path, {"format": "native", "drop": ["safety_checker.*"], "file": "without"})
    assert not without.warnings() and opened(without.path).safety_checker is None
    export = staged(tmp_path, {"format": "onnx", "graphs": ["text_encoder"], "file": "graphs"})
    assert "safety_checker" in export.notes()["left-out-component"]


@slow
def test_graphs_that_are_right_alone_and_wrong_together_fail(tmp_path, sd, monkeypatch):
    built = staged(tmp_path, {"format": "onnx", "graphs": ["vae_decoder"]})
    assert built.check()["graphs"]["all components"]["outputs"]["error"] < 1e-4
    assert list(inspect(built.path)["graphs"]) == ["vae_decoder/model.onnx"]
    assert run_staged(built)["session"].get_inputs()[0].name == "latent_sample"
    decode = graphs._run_decoder
    monkeypatch.setattr(
        graphs, "_run_decoder", lambda run, method, latents, **_: decode(run, method, -latents)
    )
    with pytest.raises(CheckError, match="with its components together"):
        built.check()


def test_a_pipeline_without_a_unet_is_not_exported(tmp_path):
    pipelines.flux().save_pretrained(tmp_path / "sd")
    with pytest.raises(WeightsmithError, match=r"transformer \(FluxTransformer2DModel\)"):
        staged(tmp_path, {"format": "onnx"})


def test_the_first_pipelines_had_no_subfolders(tmp_path):
    source = pipelines.unconditional()
    source.save_pretrained(tmp_path / "sd")
    for file in list((tmp_path / "sd").glob("*/*")):
        file.rename(tmp_path / "sd" / file.name)
    built = staged(tmp_path, NOT_RUN)
    assert torch.equal(opened(built.path).unet.conv_in.weight, source.unet.conv_in.weight)
    assert "conv_in.weight" in weightsmith.load(tmp_path / "sd")


def test_the_private_names_are_there():
    vae = pipelines.vae()
    old = {name.replace("to_q", "query"): tensor for name, tensor in vae.state_dict().items()}
    assert internals.with_present_names(vae, old).keys() == vae.state_dict().keys()
    assert internals.without_ignored(vae, ["a"]) == ["a"] and not internals.stays_in_float32(vae, "a")
    assert "safety_checker" in internals.optional_components(diffusers.StableDiffusionPipeline)
    assert internals.component_class("transformers", "CLIPTextModel") is transformers.CLIPTextModel
    assert "xl" in internals.repository_for(
        {"conditioner.embedders.1.model.transformer.resblocks.9.mlp.c_proj.bias": torch.ones(1)}
    )


@slow
@pytest.mark.usefixtures("streamed")
def test_a_pipeline_that_does_not_fit_in_memory_is_streamed(tmp_path, sd):
    make_vae_overflow(sd)
    built = staged(tmp_path, HALF)
    assert built.check()["outputs"]["error"] < 0.02 and built.details["in_float32"] == ["vae"]
    assert isinstance(built.materials.model().module.unet.conv_in.weight, StreamedTensor)


def test_init_takes_a_single_files_configuration_and_weights_as_diffusers_does(tmp_path, monkeypatch):
    state = pipelines.original_layout(pipelines.stable_diffusion())
    denoiser = {
        name.removeprefix("model."): each for name, each in state.items() if name.startswith("model.")
    }
    state |= {f"model_ema.{name.replace('.', '')}": each * 2 for name, each in denoiser.items()}
    torch.save({"state_dict": state, "global_step": 5}, tmp_path / "one.ckpt")
    monkeypatch.chdir(tmp_path)
    assert main(["init", "one.ckpt"]) == 0
    recipe = yaml.safe_load((tmp_path / "recipes/one.yaml").read_text())
    assert recipe["source"]["weights"] == "state_dict/no_ema"
    assert recipe["kind"]["files"] == ["hf://stable-diffusion-v1-5/stable-diffusion-v1-5"]


def test_joined_and_transposed_views_give_torchs_values_and_computed_ones_are_not_followed():
    values = {"a": torch.randn(6, 4), "b": torch.randn(4, 2)}

    def results(state):
        first, second = state["a"].chunk(2)
        joined = torch.cat([second, first, state["b"].T.contiguous()])
        return (
            joined,
            state["a"][:, 1:3].clone(),
            torch.cat([first, second], 1),
            joined[1:],
            state["b"].mul_(2),
        )

    follower = single_file._ViewFollower()
    state = single_file.without_values({name: ("float32", each.shape) for name, each in values.items()})
    for name, tensor in state.items():
        follower.origins[tensor] = name
    with follower:
        joined, columns, *computed = results(state)
    found = {"joined": follower.converted(joined), "columns": follower.converted(columns)}
    weights = convert(from_state_dict({name: each.clone() for name, each in values.items()}), found)
    for tensor, expected in zip(weights.values(), results(values), strict=False):
        assert torch.equal(to_torch(tensor), expected)
    assert not any(map(follower.converted, computed))
