"""Writes pose.pth as DataParallel leaves it: python -m examples.pose.make

The weights are seeded and untrained. The example is about the exported file, not about poses.
"""

from pathlib import Path

import torch

from examples.pose import PoseNet

if __name__ == "__main__":
    torch.manual_seed(0)
    model = torch.nn.DataParallel(PoseNet())
    # Gives BatchNorm statistics other than 0 and 1, so that folding it is put to the test.
    with torch.no_grad():
        for _ in range(20):
            model(torch.rand(4, 3, 256, 192))
    torch.save(model.state_dict(), Path(__file__).with_name("pose.pth"))
