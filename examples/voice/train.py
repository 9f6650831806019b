"""Trains the voice example on synthetic tones, and saves it as Bert-VITS2's training loop would.

Run: python -m examples.voice.train
"""

import json
from pathlib import Path

import torch
from torch.nn import functional

from examples.voice import FRAMES_PER_PHONEME, SAMPLES_PER_FRAME, Synthesizer

CHECKPOINT = Path(__file__).parent / "G_8000.pth"
CONFIG = json.loads((Path(__file__).parent / "config.json").read_bytes())


def tones(phonemes: torch.Tensor, speaker: torch.Tensor) -> torch.Tensor:
    """A phoneme is a pitch, and the second speaker is the louder one."""
    samples = FRAMES_PER_PHONEME * SAMPLES_PER_FRAME
    phase = (phonemes[..., None] + 1) * torch.arange(samples) * 2 * torch.pi / samples
    return torch.sin(phase).flatten(1)[:, None] * (0.4 + 0.4 * speaker[:, None, None])


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, train = Synthesizer(**CONFIG["model"]), CONFIG["train"]
    optimizer = torch.optim.AdamW(model.parameters(), train["learning_rate"], train["betas"], train["eps"])
    for _ in range(train["steps"]):
        phonemes, speaker = torch.randint(8, (4, 6)), torch.randint(2, (4,))
        audio = tones(phonemes, speaker)
        heard, divergence = model(phonemes, speaker, audio)
        optimizer.zero_grad()
        (45 * functional.l1_loss(heard, audio) + divergence).backward()
        optimizer.step()
    error = functional.l1_loss(model.infer(phonemes, speaker)[0], audio)
    print(f"mean absolute error of synthesized audio: {error:.3f}")
    state = {"model": model.state_dict(), "iteration": train["steps"], "optimizer": optimizer.state_dict()}
    torch.save(state | {"learning_rate": train["learning_rate"]}, CHECKPOINT)


if __name__ == "__main__":
    main()
