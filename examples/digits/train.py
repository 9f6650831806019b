"""Trains DigitsNet, and saves it as training loops do. Run: python -m examples.digits.train"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits

from examples.digits import DigitsNet, accuracy

HERE = Path(__file__).parent
HELD_OUT = 360
EPOCHS = 20


def split():
    """Training images and labels, then held-out ones. Images are [N, 1, 8, 8], in [0, 1]."""
    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target))
    images = (digits.images[order, None] / 16).astype(np.float32)
    labels = digits.target[order].astype(np.int64)
    return images[HELD_OUT:], labels[HELD_OUT:], images[:HELD_OUT], labels[:HELD_OUT]


def main() -> None:
    images, labels, heldout_images, heldout_labels = split()
    np.savez_compressed(HERE / "heldout.npz", image=heldout_images, label=heldout_labels)
    torch.manual_seed(0)
    model = torch.nn.DataParallel(DigitsNet())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(64):
            logits = model(torch.from_numpy(images)[batch])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels)[batch]).backward()
            optimizer.step()
        schedule.step()
    with torch.no_grad():
        score = accuracy(model.eval().module.cpu())
    state = {"epoch": EPOCHS, "state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state | {"accuracy": score}, HERE / "last.ckpt")
    print(f"held-out accuracy: {score:.2%}")


if __name__ == "__main__":
    main()
