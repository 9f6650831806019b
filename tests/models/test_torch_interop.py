import pytest
import torch

from weightsmith.models.torch_interop import from_state_dict, from_torch, to_state_dict, to_torch
from weightsmith.tensors.dtypes import DTYPES


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_dtype_keeps_its_bits(name, shape):
    tensor = (torch.rand(shape) * 4).to(getattr(torch, name))
    back = to_torch(from_torch(tensor))
    assert (back.dtype, back.shape) == (tensor.dtype, tensor.shape)
    assert back.tolist() == tensor.tolist()


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(6.0).reshape(2, 3).bfloat16().T,
        torch.ones(1).expand(4),
        torch.eye(3).to_sparse(),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([1 + 2j]).conj().imag,
        torch.nn.Parameter(torch.ones(2)),
    ],
)
def test_views_and_layouts_give_their_values(tensor):
    assert torch.equal(to_torch(from_torch(tensor)), tensor.to_dense())


def test_ties_metadata_and_extra_state_survive():
    state = torch.nn.BatchNorm1d(2).state_dict()
    buffer = torch.arange(4.0)
    state.update(tie=state["weight"].view(2), head=buffer[:2], tail=buffer[2:])
    state["_extra_state"] = {"scale": (torch.ones(1), "text")}
    weights = from_state_dict(state)
    assert weights["tie"] is weights["weight"]
    assert weights["head"] is not weights["tail"]
    back = to_state_dict(weights)
    assert list(back) == list(state)
    assert back["tie"] is back["weight"]
    assert back._metadata == state._metadata
    assert back["_extra_state"] == {"scale": (torch.ones(1), "text")}
