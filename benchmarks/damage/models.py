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


class Transcriber(nn.Module):
    """Names the sound in each frame, with an encoder and a decoder that are exported apart."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 16), nn.LayerNorm(16))
        self.decoder = _FrameDecoder()


class _FrameDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.head = Attention(16), nn.Linear(16, 8)

    def forward(self, hidden):
        return self.head(self.attention(hidden, hidden, 0))


class Follower(nn.Module):
    """Hears each frame against a background that it takes over a hundred steps to learn."""

    def __init__(self, outputs, decay=127 / 128):
        super().__init__()
        # float16 holds the default decay exactly.
        self.decay = decay
        self.hear = nn.Sequential(nn.Linear(8, 16), nn.ReLU())
        self.head = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, outputs))

    def forward(self, frame, state):
        heard = self.hear(frame)
        state = self.decay * state + (1 - self.decay) * heard
        return self.head(torch.cat([heard, state], -1)), state


class UNet(nn.Module):
    """One level with a skip connection. A `quirk` changes what it does at some sizes, but not at 16 or 32."""

    def __init__(self, quirk=None):
        super().__init__()
        self.quirk = quirk
        self.top = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU())
        self.bottom = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())
        self.head = nn.Conv2d(16, 3, 1)

    def forward(self, image):
        height, width = image.shape[2], image.shape[3]
        if self.quirk == "shifts odd images" and height % 2 == 1:
            image = image.roll(1, 2)
        if self.quirk == "flips tall images" and height > width:
            image = image.flip(2)
        if self.quirk == "blurs large images" and height * width > 64 * 64:
            image = functional.avg_pool2d(image, 5, 1, 2)
        skip = self.top(image)
        low = self.bottom(functional.max_pool2d(skip, 2, ceil_mode=True))
        if self.quirk == "skips the bottom for tiny images" and height < 4:
            up = skip
        elif self.quirk == "crops by a negative half":
            up = functional.interpolate(low, scale_factor=2)
            rows, columns = height - up.shape[2], width - up.shape[3]
            up = functional.pad(up, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
        else:
            up = functional.interpolate(low, (height, width), mode="bilinear")
        return self.head(torch.cat([skip, up], 1))


class Tagger(nn.Module):
    """Tags each frame by it and the one before. A `quirk` changes that at some lengths, not at 16 or 32."""

    def __init__(self, quirk=None):
        super().__init__()
        self.quirk = quirk
        self.embed, self.attention, self.head = nn.Linear(12, 16), Attention(16), nn.Linear(16, 8)

    def forward(self, frames):
        length = frames.shape[1]
        if self.quirk == "has a short cut for one frame" and length == 1:
            return self.head(self.embed(frames))
        if self.quirk == "thins out long inputs" and length > 500:
            frames = frames[:, ::2].repeat_interleave(2, 1)[:, :length]
        if self.quirk == "works in chunks":
            return torch.cat([self.tag(frames[:, at : at + 128]) for at in range(0, length, 128)], 1)
        return self.tag(frames)

    def tag(self, frames):
        x, places = self.embed(frames), torch.arange(frames.shape[1])
        distance = (places[:, None] - places).float()
        return self.head(self.attention(x, x, -2 * (distance - 1).abs()))


class Normalizer(nn.Module):
    """Divides by a root mean square. In float32 the `gain` cancels, and in float16 its square may not fit."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = gain
        self.embed, self.head = nn.Linear(12, 32), nn.Linear(32, 8)

    def forward(self, frame):
        hidden = self.embed(frame).relu() * self.gain
        return self.head(hidden / (hidden * hidden).mean(-1, keepdim=True).sqrt())


class SentenceEncoder(nn.Module):
    """all-MiniLM-L6-v2 with its mean pooling."""

    def __init__(self):
        from transformers import BertConfig, BertModel

        super().__init__()
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        self.bert = BertModel(BertConfig(**sizes), add_pooling_layer=False)

    def forward(self, tokens):
        return functional.normalize(self.bert(tokens).last_hidden_state.mean(1), dim=-1)
