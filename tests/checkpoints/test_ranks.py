"""The files of several ranks are joined to what torch split."""

import random
import shutil
import tracemalloc

import pytest
import torch
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import ShardOrderEntry
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from tests.checkpoints.oracle import adam_state, assert_same, network, refusal, saved, weights_of
from tests.checkpoints.ranks import cut, fsdp_state, mesh_of, save_offset_files, save_ranks
from tests.checkpoints.test_containers import pack
from weightsmith.checkpoints.find import entry_at, find_weights
from weightsmith.checkpoints.open import checkpoint_files, open_checkpoint
from weightsmith.inspection.inspect import inspect, render_inspection

pytestmark = pytest.mark.filterwarnings("ignore")
WHOLE = network().state_dict()
MATRIX = torch.arange(48.0).reshape(8, 6)


def rows(tensor=MATRIX):
    return cut(tensor, mesh_of(dist.get_world_size()), Shard(0))


def packed(folder, kind="tar"):
    files = {f"run/{file.name}": file.read_bytes() for file in folder.iterdir()}
    return pack(folder.with_name("packed"), kind, files)


def test_verls_folder_any_of_its_ranks_and_an_archive_of_it(tmp_path):
    folder = tmp_path / "actor"
    files = save_ranks(folder, 3, fsdp_state)
    save_ranks(folder, 3, lambda: adam_state(network()), "optim_world_size_3_rank_{rank}.pt")
    save_ranks(folder, 3, lambda: {"rng": torch.rand(4)}, "extra_state_world_size_3_rank_{rank}.pt")
    for path in (folder, *files):
        assert_same(weights_of(path), WHOLE)
        assert sorted(checkpoint_files(path)) == list(open_checkpoint(path).files) == files
    for kind in ("tar", "zip:deflated"):
        for member in (None, "run", f"run/{files[1].name}"):
            assert_same(find_weights(open_checkpoint(packed(folder, kind), member), None)[1], WHOLE)


@pytest.mark.parametrize(
    "name", ["{rank}.pt", "step_0_rank{rank:03}.bin", "epoch1-{rank}.ckpt", "model-{number:05}-of-00002.pt"]
)
def test_any_number_in_the_name_may_be_the_rank(tmp_path, name):
    files = save_ranks(tmp_path, 2, fsdp_state, name)
    for path in (tmp_path, *files):
        assert_same(weights_of(path), WHOLE)
        assert sorted(checkpoint_files(path)) == files


@pytest.mark.parametrize("shape", [(1,), (5,), (2, 3), (2, 2, 2)], ids=str)
def test_random_placements(tmp_path, shape):
    draw = random.Random(len(shape))
    torch.manual_seed(0)
    whole, placements = {}, {}
    for name in map("t{}.weight".format, range(30)):
        sizes = [draw.randint(0, 9) for _ in range(draw.randint(0, 3))]
        whole[name] = torch.randn(sizes).mul(9).to(draw.choice([torch.bfloat16, torch.float32, torch.int64]))
        choices = [Replicate(), *map(Shard, range(len(sizes)))]
        placements[name] = [draw.choice(choices) for _ in shape]

    def make():
        mesh = mesh_of(*shape)
        return {name: cut(tensor, mesh, *placements[name]) for name, tensor in whole.items()}

    save_ranks(tmp_path, torch.Size(shape).numel(), make)
    assert_same(weights_of(tmp_path), whole)


def test_a_shard_in_several_runs(tmp_path):
    whole = torch.arange(66.0).reshape(6, 11)

    def make():
        placement = _StridedShard(1, split_factor=3)
        share = placement._split_tensor(whole, 2, with_padding=False)[0][dist.get_rank()]
        return {"w": DTensor.from_local(share, mesh_of(2), [placement], shape=whole.shape, stride=(11, 1))}

    save_ranks(tmp_path, 2, make)
    assert_same(weights_of(tmp_path), {"w": whole})


def mlp():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(*sizes) for sizes in [(5, 12), (12, 5), (5, 5), (5, 5)]))
    model[3].weight = model[2].weight
    return model


def hybrid_state():
    """Replicas of FSDP over tensor parallelism."""
    model, mesh = mlp(), mesh_of(2, 2, 2)
    parallelize_module(model, mesh["c"], {"0": ColwiseParallel(), "1": RowwiseParallel()}, src_data_rank=None)
    return fully_shard(model, mesh=mesh["a", "b"]).state_dict()


def test_hsdp_with_tensor_parallelism_and_a_tie(tmp_path):
    save_ranks(tmp_path, 8, hybrid_state)
    weights = weights_of(tmp_path)
    assert_same(weights, mlp().state_dict())
    assert weights["2.weight"] is weights["3.weight"]


@pytest.mark.parametrize("first", [_StridedShard(0, split_factor=2), Shard(0)], ids=["torch 2.10", "alone"])
def test_an_order_of_shards(tmp_path, first):
    def make():
        mesh = mesh_of(2, 2)
        a, b = mesh.get_coordinate()
        share = MATRIX.chunk(2)[b].chunk(2)[a].clone()
        tensor = DTensor.from_local(share, mesh, [first, Shard(0)], shape=MATRIX.shape, stride=(6, 1))
        tensor._spec.shard_order = (ShardOrderEntry(tensor_dim=0, mesh_dims=(1, 0)),)
        return {"w": tensor}

    save_ranks(tmp_path, 4, make)
    assert_same(weights_of(tmp_path), {"w": MATRIX})


def test_the_stages_of_a_pipeline(tmp_path):
    def make():
        stage = dist.get_rank() // 2
        return {f"{stage}.weight": cut(MATRIX + stage, mesh_of(2, 2)["b"], Shard(0))}

    files = save_ranks(tmp_path, 4, make, "rank{rank}.pt")
    assert_same(weights_of(files[0]), {"0.weight": MATRIX, "1.weight": MATRIX + 1})
    for file in files[2:]:
        file.unlink()
    assert "missing: rank2.pt, rank3.pt" in refusal(tmp_path)


def test_replicas_of_a_mesh_that_names_no_parent(tmp_path):
    """Before torch kept the root of a mesh, the first group's ranks seemed to be all that there were."""

    def make():
        mesh = mesh_of(2, 2)["b"]
        own = DeviceMesh.from_group(mesh.get_group(), "cpu")
        return {"w": cut(MATRIX, own, Shard(0)), "b": cut(MATRIX, own, Replicate())}

    save_ranks(tmp_path, 4, make, "rank{rank}.pt")
    assert_same(weights_of(tmp_path), {"w": MATRIX, "b": MATRIX})


def test_sharded_tensors(tmp_path):
    def make():
        places = [
            sharded_tensor.ShardMetadata([0, start], [8, size], f"rank:{rank}/cpu")
            for start, size, rank in [(0, 1, 0), (1, 3, 1), (4, 2, 0)]
        ]
        own = [place for place in places if place.placement.rank() == dist.get_rank()]
        shards = [
            sharded_tensor.Shard(MATRIX.narrow(1, p.shard_offsets[1], p.shard_sizes[1]).contiguous(), p)
            for p in own
        ]
        metadata = sharded_tensor.ShardedTensorMetadata(places, MATRIX.shape)
        build = sharded_tensor.ShardedTensor._init_from_local_shards_and_global_metadata
        return {"w": build(shards, metadata)}

    files = save_ranks(tmp_path, 3, make)
    assert_same(weights_of(tmp_path), {"w": MATRIX})
    files[1].unlink()
    assert f"missing: {files[1].name}" in refusal(tmp_path)


def test_a_training_state_may_differ_outside_the_weights(tmp_path):
    def make():
        state = fsdp_state()
        state["1.running_mean"] += dist.get_rank()
        return {"model": state, "step": 7, "rank": dist.get_rank(), "loss": torch.tensor(dist.get_rank() / 2)}

    files = save_ranks(tmp_path, 2, make)
    assert_same(weights_of(files[1]), WHOLE)
    assert entry_at(open_checkpoint(files[1]), "rank") == 0


def test_one_file_is_enough_if_its_weights_are_whole(tmp_path):
    def make():
        optimizer = {"state": {0: {"exp_avg": rows()}}, "param_groups": []}
        return {"model": {"w": cut(MATRIX, mesh_of(2), Replicate())}, "optimizer": optimizer}

    first, second = save_ranks(tmp_path, 2, make, "rank{rank}.pt")
    second.unlink()
    assert_same(weights_of(first), {"w": MATRIX})


def test_columns_are_joined_in_flat_memory(tmp_path):
    whole = {"w": torch.arange(3000 * 4000).reshape(3000, 4000).float()}
    save_ranks(tmp_path, 2, lambda: {"w": cut(whole["w"], mesh_of(2), Shard(1))})
    weights = weights_of(tmp_path)
    tracemalloc.start()
    assert sum(chunk.size for chunk in weights["w"].chunks()) == 3000 * 4000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weights["w"].nbytes / 2
    assert_same(weights, whole)


@pytest.mark.parametrize("lost", range(3))
def test_a_missing_rank(tmp_path, lost):
    folder = tmp_path / "run"
    files = save_ranks(folder, 3, fsdp_state, "rank{rank}.pt")
    files.pop(lost).unlink()
    for path in (folder, *files, packed(folder)):
        assert f"missing: rank{lost}.pt" in refusal(path)


def test_one_rank_by_itself_is_refused_and_shown(tmp_path):
    files = save_ranks(tmp_path / "run", 2, lambda: {"w": rows()})
    alone = shutil.copy(files[1], tmp_path / "model.pt")
    assert "no file was found for these of the 2 ranks: 0" in refusal(alone)
    report = inspect(alone, stats=True)
    assert report["weights"][0]["tensors"][0]["shape"] == [4, 6]
    assert "Only a part of a model" in render_inspection(report)


@pytest.mark.parametrize(
    ("change", "ranks", "cause"),
    [
        (lambda: {"step": 2}, 2, "'step' is 1 in rank0.pt and 2 in rank1.pt"),
        (lambda: {"step": torch.tensor(2)}, 2, "'step' is 1 in rank0.pt and 2 in rank1.pt"),
        (lambda: {"a.w": rows(MATRIX[:6])}, 2, "another shape, dtype or layout"),
        (lambda: {"a.w": rows(MATRIX.half())}, 2, "another shape, dtype or layout"),
        (lambda: {"b.w": rows()}, 2, "missing on some of the ranks"),
        (lambda: {"a.w": MATRIX, "b.w": rows()}, 2, "not the same kind of tensor"),
        (lambda: {"a.w": MATRIX}, 2, "rank1.pt has none"),
        (lambda: {"a.b": torch.zeros(3)}, 2, "different values for 'a.b'"),
        (lambda: {"a.b": torch.ones(4)}, 2, "float32 [3] on one rank and float32 [4]"),
        (dict, 4, "these of the 4 ranks: 2, 3"),
    ],
)
def test_ranks_of_different_saves(tmp_path, change, ranks, cause):
    def make():
        return {"step": 1, "a.w": rows(), "a.b": torch.ones(3)}

    files = save_ranks(tmp_path / "run", 2, make, "rank{rank}.pt")
    shutil.copy(save_ranks(tmp_path / "other", ranks, lambda: make() | change())[1], files[1])
    assert cause in refusal(tmp_path / "run")


def test_a_rank_twice_and_ranks_left_from_a_larger_run(tmp_path):
    save_ranks(tmp_path, 4, lambda: {"w": rows()}, "rank{rank}.pt")
    files = save_ranks(tmp_path, 2, lambda: {"w": rows()}, "rank{rank}.pt")
    assert "different saves" in refusal(tmp_path)
    shutil.copy(files[0], files[1])
    assert "both saved by rank 0" in refusal(tmp_path)


def test_replicas_that_differ(tmp_path):
    save_ranks(
        tmp_path, 4, lambda: {"w": cut(MATRIX + (dist.get_rank() == 3), mesh_of(2, 2), Replicate(), Shard(0))}
    )
    assert "different values for 'w'" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("placement", "cause"), [(Partial(), "has the placement Partial"), (Shard(0), "placements call for")]
)
def test_shares_that_are_no_slices(tmp_path, placement, cause):
    def make():
        return {"w": DTensor.from_local(MATRIX, mesh_of(2), [placement], shape=MATRIX.shape, stride=(6, 1))}

    assert cause in refusal(save_ranks(tmp_path, 2, make)[0])


def test_two_saves_in_one_folder(tmp_path):
    save_ranks(tmp_path, 2, fsdp_state, "step1_rank{rank}.pt")
    files = save_ranks(tmp_path, 2, lambda: fsdp_state(1), "step2_rank{rank}.pt")
    saved(tmp_path / "epoch_0.pt", WHOLE)
    assert "several checkpoints: epoch_0.pt, step1_rank0.pt, step2_rank0.pt." in refusal(tmp_path)
    assert_same(weights_of(files[0]), WHOLE | {"2.weight": WHOLE["2.weight"] + 1})


@pytest.mark.parametrize(
    ("ranks", "make", "whole"), [(2, fsdp_state, WHOLE), (3, fsdp_state, WHOLE), (8, hybrid_state, None)]
)
def test_safetensors_with_offsets(tmp_path, ranks, make, whole):
    whole = dict(sorted((whole or mlp().state_dict()).items()))
    folder = tmp_path / "run"
    files = save_offset_files(folder, ranks, make)
    for path in (folder, packed(folder), *files[1:2]):
        assert_same(weights_of(path), whole)
    assert checkpoint_files(folder) == files == sorted(checkpoint_files(files[-1]))
    assert open_checkpoint(folder).metadata == {"format": "pt"}


def two_matrices():
    return {"a": rows(), "b": cut(MATRIX, mesh_of(dist.get_world_size()), Shard(1))}


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        ("shard-00001-*", "shard-00001-*"),
        ("shard-00002-*", "shard-00002-*"),
        ("*-model-00002-*", "*-model-00002-*"),
        ("shard-00003-model-00002-*", "shard-00003-model-00002-*"),
        ("shard-0000[23]-*", "no other rank's is beside it"),
    ],
)
def test_a_missing_file_of_offsets(tmp_path, lost, cause):
    save_offset_files(tmp_path, 3, two_matrices, {"a": 1, "b": 2})
    assert_same(weights_of(tmp_path), {"a": MATRIX, "b": MATRIX})
    for file in tmp_path.glob(lost):
        file.unlink()
    for path in (tmp_path, min(tmp_path.iterdir())):
        assert cause in refusal(path)


def test_offsets_of_different_saves_and_under_another_name(tmp_path):
    save_offset_files(tmp_path / "run", 3, two_matrices)
    files = save_offset_files(tmp_path / "run", 2, two_matrices)
    assert "leave a gap or overlap" in refusal(tmp_path / "run")
    assert "one rank's file" in refusal(shutil.copy(files[1], tmp_path / "model.safetensors"))
