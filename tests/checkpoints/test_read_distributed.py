import dataclasses
import itertools
import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from tests.checkpoints.oracle import adam_state, assert_same, flip_bit_in, network, raw, refusal, weights_of
from weightsmith.checkpoints.find import entry_at
from weightsmith.checkpoints.open import checkpoint_files, open_checkpoint
from weightsmith.checkpoints.plain import to_plain

pytestmark = pytest.mark.filterwarnings("ignore")


class CuttingPlanner(dcp.DefaultSavePlanner):
    """Saves each tensor in chunks, as its ranks would. `cuts` are the boundaries on each axis."""

    def __init__(self, cuts):
        super().__init__()
        self.boxes = list(itertools.product(*map(itertools.pairwise, cuts)))

    def create_local_plan(self):
        items = []
        for (name, tensor), box in itertools.product(self.state_dict.items(), reversed(self.boxes)):
            corner, shape = torch.Size(low for low, _ in box), torch.Size(high - low for low, high in box)
            data = TensorWriteData(
                ChunkStorageMetadata(corner, shape), TensorProperties(tensor.dtype), tensor.shape
            )
            items.append(WriteItem(MetadataIndex(name, corner), WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items, planner_data=self.mappings)
        return self.plan

    def resolve_data(self, item):
        chunk = item.tensor_data.chunk
        where = tuple(slice(low, low + size) for low, size in zip(chunk.offsets, chunk.sizes, strict=True))
        return self.state_dict[item.index.fqn][where].clone()


def save_cut(folder, state, cuts):
    writer = dcp.FileSystemWriter(folder, thread_count=3)
    dcp.save({"model": state}, storage_writer=writer, planner=CuttingPlanner(cuts), no_dist=True)
    return folder


def test_a_training_state(tmp_path):
    model = network()
    tree = {
        "app": {"model": model.state_dict(), "optim": adam_state(model)},
        "step": 3,
        "runs": [{"a": 1}, {"a": 2}],
    }
    dcp.save(tree, checkpoint_id=tmp_path, no_dist=True)
    checkpoint = open_checkpoint(tmp_path)
    assert_same(weights_of(tmp_path), model.state_dict())
    assert [to_plain(entry_at(checkpoint, key)) for key in ("step", "runs")] == [3, tree["runs"]]
    assert checkpoint_files(tmp_path) == list(checkpoint.files) == sorted(tmp_path.iterdir())
    assert "Give its folder" in refusal(tmp_path / "__0_0.distcp")


@pytest.mark.parametrize(
    "cuts",
    [[(0, 500, 1100, 1100), (0, 1000)], [(0, 1100), (0, 1, 700, 1000)], [(0, 1070, 1100), (0, 333, 1000)]],
    ids=["rows", "columns", "both"],
)
def test_chunks_are_assembled(tmp_path, cuts):
    state = {"weight": torch.randn(1100, 1000).bfloat16()}
    assert_same(weights_of(save_cut(tmp_path, state, cuts)), state)


@pytest.fixture
def folder(tmp_path):
    return save_cut(tmp_path, {"weight": torch.arange(48.0).reshape(6, 8)}, [(0, 3, 6), (0, 4, 8)])


def test_a_missing_rank(folder):
    (folder / "__0_1.distcp").unlink()
    assert "'__0_1.distcp' of one of its ranks is missing" in refusal(folder)


def test_a_truncated_rank(folder):
    os.truncate(folder / "__0_1.distcp", 100)
    assert "__0_1.distcp is truncated" in refusal(folder)


def test_an_unfinished_save(folder):
    (folder / ".metadata").unlink()
    assert "no .metadata" in refusal(folder)


def test_a_corrupt_chunk(folder):
    content = raw(torch.arange(48.0).reshape(6, 8)[3:, 4:])
    [file] = [file for file in folder.iterdir() if content in file.read_bytes()]
    flip_bit_in(file, content)
    assert "CRC" in refusal(folder)


def test_chunks_that_leave_a_hole(folder):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    entry = metadata.state_dict_metadata["model.weight"]
    last = next(chunk for chunk in entry.chunks if chunk.offsets == (3, 4))
    entry.chunks.remove(last)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "not covered by its chunks" in refusal(folder)

    entry.chunks.append(dataclasses.replace(last, offsets=torch.Size((2, 4))))
    stored = metadata.storage_data[MetadataIndex("model.weight", (3, 4))]
    metadata.storage_data[MetadataIndex("model.weight", (2, 4))] = stored
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "overlaps another" in refusal(folder)


def test_flat_parameters_are_refused(tmp_path):
    dcp.save({"model": {"block._flat_param": torch.ones(9)}}, checkpoint_id=tmp_path, no_dist=True)
    assert "FULL_STATE_DICT" in refusal(tmp_path)
