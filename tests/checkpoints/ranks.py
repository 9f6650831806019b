"""Saves each rank's file with torch's own classes. The ranks take turns in this process."""

import contextlib

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.checkpoints.oracle import network

VERL = "model_world_size_{ranks}_rank_{rank}.pt"


@contextlib.contextmanager
def as_rank(rank, ranks):
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()
        # It would give the next rank this one's mesh.
        _clear_sharding_prop_cache()


def save_ranks(folder, ranks, make, name=VERL):
    """`make` is called as each rank, and gives what that rank saves. Returns the files."""
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / name.format(rank=rank, ranks=ranks, number=rank + 1) for rank in range(ranks)]
    for rank, file in enumerate(files):
        with as_rank(rank, ranks):
            torch.save(make(), file)
    return files


def save_offset_files(folder, ranks, make, mapping=None):
    """The steps of dcp.save with HuggingFaceStorageWriter, which would need all ranks at once."""
    planners = []
    for rank in range(ranks):
        with as_rank(rank, ranks):
            planner = dcp.DefaultSavePlanner()
            planner.set_up_planner(make(), is_coordinator=rank == 0)
            planners.append((planner, planner.create_local_plan()))
    plans, _ = planners[0][0].create_global_plan([plan for _, plan in planners])
    writer = dcp.HuggingFaceStorageWriter(str(folder), mapping, save_distributed=True)
    folder.mkdir(parents=True, exist_ok=True)
    for rank, plan in enumerate(writer.prepare_global_plan(plans)):
        with as_rank(rank, ranks):
            writer.write_data(plan, planners[rank][0]).wait()
    return sorted(folder.iterdir())


def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=tuple("abc"[: len(shape)]))


def cut(tensor, mesh, *placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def fsdp_state(shift=0):
    """The state dict of `network` under FSDP, with `shift` added to its last weight."""
    model = network()
    model[2].weight.data += shift
    return fully_shard(model, mesh=mesh_of(dist.get_world_size())).state_dict()
