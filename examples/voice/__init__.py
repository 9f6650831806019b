"""A tiny text-to-speech model with the parts and names of VITS. Each phoneme lasts equally long."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

FRAMES_PER_PHONEME = 2
SAMPLES_PER_FRAME = 16


class TextEncoder(nn.Module):
    """The prior: from phonemes to the mean and log deviation of each frame's latent."""

    def __init__(self, phonemes: int, width: int) -> None:
        super().__init__()
        self.emb = nn.Embedding(phonemes, width)
        self.encoder = nn.Conv1d(width, width, 3, padding=1)
        self.proj = nn.Conv1d(width, 2 * width, 1)

    def forward(self, phonemes: Tensor) -> tuple[Tensor, ...]:
        hidden = self.emb(phonemes).transpose(1, 2)
        hidden = hidden + functional.gelu(self.encoder(hidden))
        return self.proj(hidden).repeat_interleave(FRAMES_PER_PHONEME, dim=2).chunk(2, dim=1)


class PosteriorEncoder(nn.Module):
    """From a recording to the same figures. Only training has a recording, so releases drop this."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.pre = nn.Conv1d(1, width, SAMPLES_PER_FRAME, stride=SAMPLES_PER_FRAME)
        self.enc = weight_norm(nn.Conv1d(width, width, 5, padding=2))
        self.proj = nn.Conv1d(width, 2 * width, 1)

    def forward(self, audio: Tensor) -> tuple[Tensor, ...]:
        hidden = self.pre(audio)
        return self.proj(hidden + torch.tanh(self.enc(hidden))).chunk(2, dim=1)


class Coupling(nn.Module):
    """An invertible step: one half of the channels, and the speaker, shift the other half."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.pre = nn.Conv1d(width // 2, width, 3, padding=1)
        self.post = nn.Conv1d(width, width // 2, 1)

    def forward(self, latent: Tensor, voice: Tensor, reverse: bool = False) -> Tensor:
        fixed, moved = latent.chunk(2, dim=1)
        shift = self.post(torch.tanh(self.pre(fixed) + voice))
        return torch.cat([fixed, moved - shift if reverse else moved + shift], dim=1)


class Generator(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv_pre = nn.Conv1d(width, width, 3, padding=1)
        self.ups = nn.ModuleList(weight_norm(nn.ConvTranspose1d(width, width, 8, 4, 2)) for _ in range(2))
        self.conv_post = nn.Conv1d(width, 1, 7, padding=3, bias=False)

    def forward(self, latent: Tensor, voice: Tensor) -> Tensor:
        hidden = self.conv_pre(latent) + voice
        for up in self.ups:
            hidden = up(functional.leaky_relu(hidden, 0.1))
        return torch.tanh(self.conv_post(functional.leaky_relu(hidden, 0.1)))


class Synthesizer(nn.Module):
    def __init__(self, phonemes: int, speakers: int, width: int) -> None:
        super().__init__()
        self.enc_p = TextEncoder(phonemes, width)
        self.dec = Generator(width)
        self.enc_q = PosteriorEncoder(width)
        self.flow = Coupling(width)
        self.emb_g = nn.Embedding(speakers, width)

    def forward(self, phonemes: Tensor, speaker: Tensor, audio: Tensor) -> tuple[Tensor, Tensor]:
        """For training: the reconstructed audio, and the posterior's divergence from the prior."""
        voice = self.emb_g(speaker)[..., None]
        mean_q, logs_q = self.enc_q(audio)
        latent = mean_q + torch.randn_like(mean_q) * logs_q.exp()
        mean_p, logs_p = self.enc_p(phonemes)
        distance = (self.flow(latent, voice) - mean_p) / logs_p.exp()
        return self.dec(latent, voice), (logs_p - logs_q - 0.5 + 0.5 * distance**2).mean()

    def infer(
        self, phonemes: Tensor, speaker: Tensor, noise_scale: float = 0.667
    ) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        """The audio, and then the steps on the way to it."""
        voice = self.emb_g(speaker)[..., None]
        mean, logs = self.enc_p(phonemes)
        latent = mean + torch.randn_like(mean) * logs.exp() * noise_scale
        return self.dec(self.flow(latent, voice, reverse=True), voice), (latent, mean, logs)
