import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_layers():
    torch.manual_seed(0)
