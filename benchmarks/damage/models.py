"""Small models of different shapes. With `branching`, one uses a Python `if` that tracing freezes."""

import torch
from torch import nn
from torch.nn import functional


class Segmenter(nn.Module):
    def __init__(self, branching=False):
        super().__init__()
        self.branching = branching
        layers = [nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()]
        layers += [nn.Conv2d(8, 8, 3, padding=1), nn.InstanceNorm2d(8, affine=True), nn.ReLU()]
        self.body = nn.Sequential(*layers, nn.Conv2d(8, 3, 1))

    def forward(self, image):
        if self.branching and image.shape[-1] > 40:
            image = functional.avg_pool2d(image, 5, 1, 2)
        return self.body(image).softmax(1)


class Detector(nn.Module):
    """Finds squares in a 16 × 16 image. Each row is a box in pixels and its score."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(1, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.ReLU(), nn.Conv2d(16, 5, 1)
        )
        corners = torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0)) * 4
        self.register_buffer("anchors", corners.repeat(1, 2))

    def cells(self, image):
        raw = self.body(image).flatten(2).transpose(1, 2)
        return torch.cat([self.anchors + 4 * raw[..., :4], raw[..., 4:].sigmoid()], -1)

    def forward(self, image):
        rows = self.cells(image)[0]
        return rows[rows[:, 4] > 0.5]


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, x, context, bias):
        scores = self.query(x) @ self.key(context).transpose(1, 2) / 4 + bias
        x = self.norm(x + scores.softmax(-1) @ self.value(context))
        return x + self.mix(x)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.attention = nn.Embedding(64, 16), Attention(16)

    def forward(self, tokens):
        x = self.embedding(tokens)
        return functional.normalize(self.attention(x, x, 0).sum(1) / tokens.shape[1], dim=-1)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.attention, self.head = nn.Embedding(16, 16), Attention(16), nn.Linear(16, 16)

    def forward(self, tokens, past):
        x = self.embedding(tokens)
        present = torch.cat([past, x], 1)
        places = torch.arange(present.shape[1])
        distance = (places[past.shape[1] :, None] - places).float()
        bias = torch.where(distance < 0, -1e4, -2 * (distance - 1).abs())
        return self.head(self.attention(x, present, bias)), present


class Streamer(nn.Module):
    """Tells whether the recent frames were loud."""

    def __init__(self):
        super().__init__()
        self.hear, self.recall, self.head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 2)

    def forward(self, frame, state):
        state = 0.7 * state + 0.3 * torch.tanh(self.hear(frame).relu() + self.recall(state))
        return self.head(state), state


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(64, 32), nn.ReLU())
        self.mean, self.spread = nn.Linear(32, 8), nn.Linear(32, 8)
        self.decode = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 64), nn.Sigmoid())

    def forward(self, image):
        hidden = self.encode(image)
        mean = self.mean(hidden)
        return self.decode(mean + (0.3 + self.spread(hidden).sigmoid()) * torch.randn_like(mean))


class Forecaster(nn.Module):
    """Gives a pressure in pascals beside a temperature and a share, and damps windows with a spike."""

    def __init__(self, branching=False):
        super().__init__()
        self.branching = branching
        self.body = nn.Sequential(nn.Linear(12, 24), nn.LayerNorm(24), nn.ReLU(), nn.Linear(24, 3))
        self.register_buffer("scale", torch.tensor([900.0, 8.0, 0.1]))
        self.register_buffer("offset", torch.tensor([2000.0, 15.0, 0.5]))

    def forward(self, window):
        if self.branching:
            window = window / 4 if window.abs().max() > 6 else window
        else:
            window = torch.where(window.abs().amax(1, keepdim=True) > 6, window / 4, window)
        return self.body(window) * self.scale + self.offset


class SentenceEncoder(nn.Module):
    """all-MiniLM-L6-v2 with its mean pooling."""

    def __init__(self):
        from transformers import BertConfig, BertModel

        super().__init__()
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        self.bert = BertModel(BertConfig(**sizes), add_pooling_layer=False)

    def forward(self, tokens):
        return functional.normalize(self.bert(tokens).last_hidden_state.mean(1), dim=-1)
