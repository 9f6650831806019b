"""Parts of a model that can't be joined are refused, and whole models with names like theirs are not."""

import json
import shutil
from argparse import Namespace

import pytest
import torch
import transformers
from omegaconf import OmegaConf
from safetensors.torch import save_file

from tests.checkpoints.oracle import assert_same, network, refusal, saved, weights_of
from tests.checkpoints.test_containers import pack
from weightsmith.checkpoints.find import find_weights
from weightsmith.checkpoints.open import checkpoint_files, open_checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.inspection.inspect import inspect, render_inspection

STATE = {"fc.weight": torch.ones(2, 3)}
DEEPSPEED = {"module": STATE, "mp_world_size": 1, "dp_world_size": 8, "ds_version": "0.15"}


def megatron(**settings):
    sizes = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "data_parallel_size": 8}
    return {"args": Namespace(**sizes | settings), "model": STATE}


def write(folder, names, content=None):
    """Without `content`, each file gets other weights."""
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        save = save_file if name.endswith(".safetensors") else torch.save
        save(content or {"fc.weight": STATE["fc.weight"] + number}, folder / name)
    return [folder / name for name in names]


def archive_of(folder):
    files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.*")}
    return pack(folder.with_name("packed"), "tar", files)


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        (megatron(tensor_model_parallel_size=2), "tensor_model_parallel_size=2). Join them with Megatron"),
        (megatron(pipeline_model_parallel_size=4, ckpt_format="torch"), "pipeline_model_parallel_size=4"),
        (megatron(expert_model_parallel_size=2), "expert_model_parallel_size=2"),
        ({"args": Namespace(model_parallel_size=2), "model": STATE}, "model_parallel_size=2"),
        (
            {"hyper_parameters": OmegaConf.create({"cfg": {"tensor_model_parallel_size": 2}}), "net": STATE},
            "megatron_change_num_partitions.py",
        ),
        (DEEPSPEED | {"mp_world_size": 2}, "mp_world_size=2). Join them with DeepSpeed's ds_to_universal"),
        (DEEPSPEED | {"module": None}, "a DeepSpeed pipeline"),
        (DEEPSPEED | {"num_experts": [4]}, "mixture of experts"),
        ({"model": STATE, "shard_metadata": {"world_size": 8}}, "consolidate_sharded_model_checkpoints"),
    ],
)
def test_a_file_that_says_it_is_a_part(tmp_path, tree, cause):
    path = saved(tmp_path / "renamed.pt", tree)
    assert cause in refusal(path)
    assert cause in refusal(path, "/")
    assert cause in render_inspection(inspect(path))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["consolidated.00.pth", "consolidated.01.pth"], "convert_llama_weights_to_hf.py"),
        (["consolidated.01.pth"], "convert_llama_weights_to_hf.py"),
        (["model-rank-0-part-0.safetensors", "model-rank-1-part-0.safetensors"], "vLLM"),
        (["model-rank-0-part-0.safetensors", "model-rank-0-part-1.safetensors"], "vLLM"),
        (["mp_rank_00_model_states.pt", "mp_rank_01_model_states.pt"], "ds_to_universal.py"),
        (["layer_03-model_00-model_states.pt"], "a file for each layer"),
        (["layer_0_expert_0_mp_rank_00_model_states.pt"], "a file for each expert"),
        (["tp_00_00.pt"], "tensor-parallel inference"),
        (["model0-mp8.safetensors"], "--model-parallel 1"),
        (["mp_rank_00/model_weights.ckpt", "mp_rank_01/model_weights.ckpt"], "Megatron"),
        (["tp_rank_00_pp_rank_000/last.ckpt", "tp_rank_00_pp_rank_001/last.ckpt"], "Megatron"),
        (["model-00001-of-00002.safetensors"], "*.index.json"),
        (["pytorch_model_00001-of-00072.bin"], "*.index.json"),
        (["rank0.safetensors", "rank1.safetensors"], "has other weights"),
        (["dp_rank_00_tp_rank_00.pt", "dp_rank_00_tp_rank_01.pt"], "has other weights"),
        (["best-model_part-0.pt", "best-model_part-1.pt"], "has other weights"),
        (["model_world_size_2_rank_0.pt"], "others are missing"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_file_that_is_named_as_a_part(tmp_path, names, cause):
    folder = tmp_path / "run"
    files = write(folder, names)
    archive = archive_of(folder)
    for path in (folder, archive, *files):
        assert cause in refusal(path)
    with pytest.raises(WeightsmithError, match=r" is one "):
        find_weights(open_checkpoint(archive, names[0]), None)
    report = inspect(files[0])
    assert cause in report["part"]
    assert report["weights"][0]["elements"] == 6


@pytest.mark.parametrize(
    ("names", "content"),
    [
        (["mp_rank_00/model_optim_rng.pt"], megatron(context_parallel_size=2)),
        (["mp_rank_00/model_weights.ckpt"], None),
        (["joined.pt"], megatron(tensor_model_parallel_size=2, ckpt_format="torch_dcp")),
        (["mp_rank_00_model_states.pt"], DEEPSPEED),
        (["consolidated.00.pth"], None),
        (["model-rank-0-part-0.safetensors"], None),
        (["model0-mp1.safetensors"], None),
        (["model-00001-of-00001.safetensors"], None),
        (["model_world_size_1_rank_0.pt"], None),
        (["lora_rank8.safetensors", "lora_rank16.safetensors"], None),
        (["epoch_0.pt", "epoch_1.pt"], None),
        (["fold_1_of_5.pt", "fold_2_of_5.pt"], None),
        (["rank1.safetensors", "rank0.safetensors"], STATE),
    ],
)
def test_a_whole_model_is_read(tmp_path, names, content):
    path = write(tmp_path, names, content)[0]
    assert_same(weights_of(path), STATE)
    assert checkpoint_files(path) == [path]
    assert "part" not in inspect(path)


def test_data_parallel_replicas(tmp_path):
    states = [network().state_dict() for _ in range(3)]
    for rank, state in enumerate(states):
        state["1.running_mean"] += rank
        saved(tmp_path / f"rank_{rank}.pt", {"model": state, "rng": torch.rand(2)})
    assert_same(weights_of(tmp_path), states[0])
    assert_same(weights_of(tmp_path / "rank_1.pt"), states[1])


@pytest.mark.parametrize("is_split", [True, False])
def test_ranks_with_a_folder_each(tmp_path, is_split):
    for rank in range(2):
        (tmp_path / f"rank_{rank}").mkdir()
        torch.save({"weight": torch.full((2, 4), float(rank * is_split))}, tmp_path / f"rank_{rank}/model.pt")
    part = open_checkpoint(tmp_path / "rank_0/model.pt").part
    assert "rank_1 has other weights" in part if is_split else part is None


def test_llamas_first_rank_by_itself(tmp_path):
    name = "layers.0.attention.wq.weight"
    assert "one of the 2 ranks" in refusal(saved(tmp_path / "consolidated.00.pth", {name: torch.ones(4, 8)}))
    for whole in ({name: torch.ones(8, 8)}, {name: torch.ones(8, 10)}):
        assert_same(weights_of(saved(tmp_path / "consolidated.00.pth", whole)), whole)


def test_a_shard_of_any_name_is_known_by_its_index(tmp_path):
    first, _ = write(tmp_path, ["body.safetensors", "head.safetensors"])
    index = tmp_path / "net.index.json"
    index.write_text(json.dumps({"weight_map": {"fc.weight": first.name, "out.weight": "head.safetensors"}}))
    assert "one of the shards that net.index.json lists" in refusal(first)
    for text in (json.dumps({"weight_map": {"fc.weight": first.name}}), "{"):
        index.write_text(text)
        assert_same(weights_of(first), STATE)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config).half()


@pytest.mark.parametrize("size", ["1KB", "1GB"])
@pytest.mark.parametrize("other_size", ["1KB", "1GB"])
def test_variants(tmp_path, model, size, other_size):
    folder = tmp_path / "model"

    def add(variant, size):
        model.save_pretrained(tmp_path / f"{variant}", variant=variant, max_shard_size=size)
        shutil.copytree(tmp_path / f"{variant}", folder, dirs_exist_ok=True)
        return {file.name for file in (tmp_path / f"{variant}").glob("model*")}

    files = add("fp16", size)
    for path in (folder, archive_of(folder)):
        assert_same(dict(sorted(weights_of(path).items())), dict(sorted(model.state_dict().items())))
    assert {file.name for file in checkpoint_files(folder)} == files
    add("bf16", other_size)
    for path in (folder, archive_of(folder)):
        assert all(word in refusal(path) for word in ("several checkpoints", "fp16", "bf16"))
    files = add(None, other_size)
    assert {file.name for file in checkpoint_files(folder)} == files
    assert open_checkpoint(archive_of(folder)).member in files


def test_variants_in_bin_files(tmp_path):
    [shard] = write(tmp_path, ["pytorch_model.fp16-00001-of-00002.bin"])
    assert "without their *.index.json" in refusal(tmp_path)
    index = tmp_path / "pytorch_model.bin.index.fp16.json"
    index.write_text(json.dumps({"weight_map": {"fc.weight": shard.name}}))
    assert checkpoint_files(tmp_path) == [index, shard]
    [plain] = write(tmp_path, ["model-00001-of-00002.safetensors"])
    assert "without their *.index.json" in refusal(tmp_path)
    plain.unlink()
    shard.unlink()
    preferred = write(tmp_path, ["model.fp16.safetensors"])
    assert checkpoint_files(tmp_path) == preferred
