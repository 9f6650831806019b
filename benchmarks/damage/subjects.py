"""The models on trial: each with its weights, its recipe, its samples and other inputs for the judge."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn.functional import cross_entropy, mse_loss

from benchmarks.damage import harm, models
from benchmarks.measure import REPOSITORY
from examples.digits import DigitsNet
from examples.resnet import ResNet

# The gates of lossy artifacts, as a user would set them who can't accept 5% of changed answers.
SAME_CLASS, CLOSE = {"top1": 0.97}, {"tolerance": 0.05}


@dataclass
class Subject:
    module: torch.nn.Module
    signature: dict
    samples: torch.Tensor
    others: list
    task: tuple
    gate: dict
    arguments: dict = field(default_factory=dict)

    def __post_init__(self):
        self.module.eval()
        self.others = [np.ascontiguousarray(batch) for batch in self.others]


def _train(module, loss, steps=120):
    optimizer = torch.optim.Adam(module.parameters(), 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(module).backward()
        optimizer.step()
    return module


def _input(name, shape, **more):
    return {name: {"shape": shape, "data": "samples.npy", **more}}


def _digits():
    with np.load(REPOSITORY / "examples/digits/heldout.npz") as heldout:
        return torch.from_numpy(heldout["image"])


def classifier():
    module, images = DigitsNet(), _digits()
    saved = torch.load(REPOSITORY / "examples/digits/last.ckpt")["state_dict"]
    module.load_state_dict({name.removeprefix("module."): tensor for name, tensor in saved.items()})
    signature = {"inputs": _input("image", ["batch", 1, 8, 8])}
    return Subject(module, signature, images[:160], [images[160:]], harm.CLASSES, SAME_CLASS)


def segmenter():
    def scenes(count, side):
        regions = torch.randint(3, (count, side // 4, side // 4))
        regions = regions.repeat_interleave(4, 1).repeat_interleave(4, 2)
        return regions[:, None] - 1 + 0.3 * torch.randn(count, 1, side, side), regions

    images, regions = scenes(8, 16)
    module = _train(models.Segmenter(), lambda net: cross_entropy(net.body(images), regions), 60)
    signature = {"inputs": _input("image", ["batch", 1, "height", "width"])}
    signature["dims"] = {"height": 16, "width": 16}
    others = [scenes(8, 16)[0], scenes(2, 48)[0]]
    return Subject(module, signature, scenes(32, 16)[0], others, harm.CLASSES, SAME_CLASS)


def detector():
    def scenes(count):
        images, rows = 0.1 * torch.randn(count, 1, 16, 16), torch.zeros(count, 16, 5)
        for index in range(count):
            for cell in torch.randperm(16)[: 1 + index % 4].tolist():
                top, left = (4 * place + int(torch.randint(2, ())) for place in divmod(cell, 4))
                images[index, 0, top : top + 3, left : left + 3] += 1
                rows[index, cell] = torch.tensor([top, left, top + 3, left + 3, 1])
        return images, rows

    def loss(net):
        cells, present = net.cells(images), rows[..., 4] > 0
        return mse_loss(cells[present], rows[present]) + 10 * mse_loss(cells[..., 4], rows[..., 4])

    images, rows = scenes(32)
    module = _train(models.Detector(), loss)
    signature = {"inputs": _input("image", [1, 1, 16, 16]), "outputs": {"rows": {"compare": "rows"}}}
    return Subject(module, signature, scenes(32)[0], [scenes(48)[0]], harm.BOXES, CLOSE)


def encoder():
    def texts(count, length):
        topics = torch.randint(8, (count, 1))
        on_topic = 8 * topics + torch.randint(8, (count, length))
        return on_topic.where(torch.rand(count, length) < 0.6, torch.randint(64, (count, length))), topics

    tokens, topics = texts(128, 10)
    module = _train(models.Encoder(), lambda net: cross_entropy(4 * net(tokens)[:, :8], topics[:, 0]), 40)
    signature = {"inputs": _input("tokens", ["batch", "length"], dtype="int64")}
    signature["dims"] = {"length": 10}
    others = [texts(64, length)[0] for length in (5, 10, 40)]
    return Subject(module, signature, texts(64, 10)[0], others, harm.EMBEDDINGS, CLOSE)


def decoder():
    def texts(count, length):
        """Each token follows from the one before the last, so the cache is needed."""
        tokens = torch.randint(16, (count, length))
        for place in range(2, length):
            tokens[:, place] = (5 * tokens[:, place - 2] + 3) % 16
        return tokens

    def loss(net):
        return cross_entropy(net(tokens[:, :-1], torch.zeros(64, 0, 16))[0][:, 1:].mT, tokens[:, 2:])

    tokens = texts(64, 8)
    inputs = _input("tokens", ["batch", "length"], dtype="int64")
    signature = {
        "inputs": inputs | {"past": {"shape": ["batch", "before", 16]}},
        "dims": {"length": 6, "before": 2},
        "outputs": {"logits": {"at": 0, "class_axis": -1}, "present": {"at": 1, "feeds": "past"}},
    }
    module = _train(models.Decoder(), loss, 80)
    return Subject(module, signature, texts(48, 6), [texts(48, 14)], harm.NEXT_TOKENS, SAME_CLASS)


def streamer():
    def sound(steps, count):
        loud = (torch.rand(steps // 6, count) < 0.5).repeat_interleave(6, 0)
        return torch.randn(steps, count, 8) + loud[..., None] * 0.6, loud.long()

    def loss(net):
        state, total = torch.zeros(64, 16), 0
        for frame, label in zip(frames, loud, strict=True):
            logits, state = net(frame, state)
            total += cross_entropy(logits, label)
        return total

    frames, loud = sound(12, 64)
    signature = {
        "inputs": _input("frame", ["batch", 8]) | {"state": {"shape": ["batch", 16], "fill": 0}},
        "outputs": {"logits": {"at": 0}, "next": {"at": 1, "feeds": "state"}},
    }
    module = _train(models.Streamer(), loss, 40)
    samples = sound(12, 16)[0].flatten(0, 1)
    return Subject(module, signature, samples, list(sound(30, 32)[0]), harm.DECISIONS, SAME_CLASS)


def autoencoder():
    images = _digits().flatten(1)
    module = _train(models.Autoencoder(), lambda net: mse_loss(net(images[:160]), images[:160]))
    signature = {"inputs": _input("image", ["batch", 64])}
    return Subject(module, signature, images[:64], [images[300:340]], harm.DRAWS, CLOSE)


def forecaster():
    def windows(count):
        values = torch.randn(count, 12).cumsum(1) / 3
        values[5::7, 4] += 9
        return values

    seen = windows(128)
    truth = torch.stack([seen[:, -1], seen[:, 6:].mean(1), seen[:, -1] - seen[:, -4]], 1)
    module = _train(models.Forecaster(), lambda net: mse_loss((net(seen) - net.offset) / net.scale, truth))
    signature = {"inputs": _input("window", ["batch", 12])}
    return Subject(module, signature, windows(64), list(windows(140).split(4)), harm.FORECASTS, CLOSE)


def _download(repository, file):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, file)


def resnet18():
    from sklearn.datasets import load_sample_images

    module = ResNet(18)
    module.load_state_dict(harm.load_file(_download("timm/resnet18.a1_in1k", "model.safetensors")))
    photos = torch.from_numpy(np.stack(load_sample_images().images)).permute(0, 3, 1, 2)
    tiles = torch.nn.functional.avg_pool2d((photos / 255 - 0.45) / 0.225, 2).unfold(2, 64, 48)
    tiles = tiles.unfold(3, 64, 48).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    signature = {"inputs": _input("image", ["batch", 3, 64, 64])}
    return Subject(module, signature, tiles[::4], [tiles[1::2]], harm.CLASSES, SAME_CLASS, {"depth": 18})


def minilm():
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    name, module = "sentence-transformers/all-MiniLM-L6-v2", models.SentenceEncoder()
    weights = harm.load_file(_download(name, "model.safetensors"))
    module.bert.load_state_dict({key: weights[key] for key in module.bert.state_dict()})
    tokenizer = Tokenizer.from_file(_download(name, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(12)
    texts = [" ".join(text.split()[20:40]) for text in topics.values() if len(text.split()) > 40]
    tokens = torch.tensor([tokenizer.encode(text).ids for text in texts[:32]])
    signature = {"inputs": _input("tokens", ["batch", 12], dtype="int64")}
    return Subject(module, signature, tokens[:12], [tokens[12:]], harm.EMBEDDINGS, CLOSE)


SMALL = [classifier, segmenter, detector, encoder, decoder, streamer, autoencoder, forecaster]
LARGE = [resnet18, minilm]
