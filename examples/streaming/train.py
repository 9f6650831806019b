"""Trains the streaming example on synthetic recordings.

Run: python -m examples.streaming.train
"""

from pathlib import Path

import torch
from torch.nn import functional

from examples.streaming import WIDTH, Detector, recordings

CHECKPOINT = Path(__file__).parent / "detector.pt"
BATCH = 32


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = Detector()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(300):
        frames, is_on = recordings(BATCH, 64)
        heard, _ = model(frames, (torch.zeros(1, BATCH, WIDTH), torch.zeros(1, BATCH, WIDTH)))
        optimizer.zero_grad()
        functional.binary_cross_entropy(heard, is_on).backward()
        optimizer.step()
    print(f"frames heard correctly: {(heard.round() == is_on).float().mean():.0%}")
    torch.save(model.state_dict(), CHECKPOINT)


if __name__ == "__main__":
    main()
