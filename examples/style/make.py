"""Writes style.pth and emap.npz: python -m examples.style.make

The weights are seeded and untrained. The example is about the exported files, not about pictures.
"""

from pathlib import Path

import numpy as np
import torch

from examples.style import StyleNet

if __name__ == "__main__":
    torch.manual_seed(0)
    torch.save(StyleNet().state_dict(), Path(__file__).with_name("style.pth"))
    # A permutation matrix, because its megabyte compresses to almost nothing.
    emap = torch.eye(512)[torch.randperm(512)]
    np.savez_compressed(Path(__file__).with_name("emap.npz"), emap=emap.numpy())
