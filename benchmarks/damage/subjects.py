"""The models on trial: each with its weights, its recipe, its samples and other inputs for the judge."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import cross_entropy, mse_loss, one_hot

from benchmarks.damage import harm, injuries, models
from benchmarks.damage.setups import USUAL_ARTIFACTS, Setup, Subject, TransformersSubject
from benchmarks.measure import REPOSITORY
from examples.digits import DigitsNet
from examples.resnet import ResNet

# The gates of lossy artifacts, as a user would set them who can't accept 5% of changed answers.
SAME_CLASS, CLOSE = {"top1": 0.97}, {"tolerance": 0.05}
_LARGEST_HALF = 65504


def _train(module, loss, steps=120):
    optimizer = torch.optim.Adam(module.parameters(), 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(module).backward()
        optimizer.step()
    return module


def _input(name, shape, **more):
    return {name: {"shape": shape, "data": "samples.npy", **more}}


def _traced_branches(subject):
    """The exports of a model that uses a Python `if`."""
    branching, traced = subject.with_arguments(branching=True), {"exporter": "torchscript"}
    exports = {"onnx": traced, "onnx float16": traced, "torchscript": {}}
    return [Setup(branching, artifact, "traced branch", "", options) for artifact, options in exports.items()]


def _size_quirks(subject, *quirks):
    """The exports of a model whose code goes another way at some sizes."""
    return [
        Setup(subject.with_arguments(quirk=quirk), artifact, "size quirk", quirk)
        for quirk in quirks
        for artifact in ("onnx", "onnx int8", "torchscript")
    ]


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
    subject = Subject(module, signature, scenes(32, 16)[0], others, harm.CLASSES, SAME_CLASS)
    return replace(subject, risks=_traced_branches(subject))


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
    subject = Subject(module, signature, windows(64), list(windows(140).split(4)), harm.FORECASTS, CLOSE)
    return replace(subject, risks=_traced_branches(subject))


def _sounds(count, length):
    """Noisy frames, and which of eight sounds is in each."""
    sounds = torch.randint(8, (count, length))
    return 2 * one_hot(sounds, 12) + 0.3 * torch.randn(count, length, 12), sounds


def _transcriber():
    """An encoder-decoder whose recipe says that the encoder feeds the decoder."""
    frames, sounds = _sounds(64, 6)
    module = models.Transcriber()
    _train(module, lambda net: cross_entropy(net.decoder(net.encoder(frames)).mT, sounds), 40)
    encoder = {"call": "encoder", "inputs": _input("frames", ["batch", "time", 12])}
    encoder["outputs"] = {"hidden": {"feeds": "decoder.hidden"}}
    decoder = {"call": "decoder", "inputs": {"hidden": {"shape": ["batch", "time", 16]}}}
    decoder["outputs"] = {"logits": {"class_axis": -1}}
    signature = {"graphs": {"encoder": encoder, "decoder": decoder}, "dims": {"time": 6}}
    others = [_sounds(64, 6)[0], _sounds(16, 25)[0]]
    subject = Subject(module, signature, _sounds(64, 6)[0], others, harm.TRANSCRIPTS, SAME_CLASS)
    return replace(subject, artifacts=(*USUAL_ARTIFACTS, "onnx static int8"))


def _without_link(subject):
    """The same graphs, each with samples of its own. The decoder is first, so it gives the classes."""
    encoder, decoder = subject.signature["graphs"].values()
    graphs = {
        "decoder": decoder | {"inputs": _input("hidden", ["batch", "time", 16], data="hidden.npy")},
        "encoder": encoder | {"outputs": ["hidden"]},
    }
    return replace(
        subject,
        signature=subject.signature | {"graphs": graphs},
        data={"hidden.npy": subject.module.encoder(subject.samples).detach()},
        task=harm.transcripts_of_unlinked_graphs(subject.module),
    )


def _with_hum(subject, level):
    """The encoder ignores one loud feature, beside which int8 has few steps left for the others."""
    module = deepcopy(subject.module)
    module.encoder[0].weight.data[:, -1] = 0
    hum = level * torch.eye(12)[-1]
    others = [batch + hum.numpy() for batch in subject.others]
    return replace(subject, module=module, samples=subject.samples + hum, others=others)


_HUMS = (30, 300, 600, 3000)


def linked_graphs():
    subject = _transcriber()
    risks = [Setup(_with_hum(subject, level), "onnx int8", "loud feature", str(level)) for level in _HUMS]
    return replace(subject, risks=risks)


def unlinked_graphs():
    linked, risks = _transcriber(), []
    for level in _HUMS:
        humming = _without_link(_with_hum(linked, level))
        risks.append(Setup(replace(humming, gate=CLOSE), "onnx int8", "loud feature", str(level)))
        risks.append(Setup(humming, "onnx int8", "unbounded graph", f"loud feature {level}"))
    # With top1 alone, nothing bounds the encoder.
    risks.append(Setup(_without_link(linked), "onnx int8", "unbounded graph", is_injured=True))
    return replace(_without_link(linked), gate=CLOSE, risks=risks)


def _recording(steps, count):
    """Frames in which events lie over a steady background, and the events alone."""
    events = (torch.rand(steps, count, 1) < 0.5) * (0.4 + 0.8 * torch.rand(steps, count, 1))
    background = 0.5 + 2 * torch.rand(count, 1)
    return events + background + 0.1 * torch.randn(steps, count, 8), events


def _follower(outputs, loss, batch, task, gate):
    """A model with slow state. Its samples are one recording of 600 frames, and the judge's is longer."""
    frames, events = _recording(400, 16)
    module = models.Follower(outputs)
    # The state is a running mean, so one product gives it for all the steps.
    age = torch.arange(400)[:, None] - torch.arange(400)
    shares = ((1 - module.decay) * module.decay**age).tril()

    def stream_loss(net):
        heard = net.hear(frames)
        states = torch.einsum("st,tbc->sbc", shares, heard)
        return loss(net.head(torch.cat([heard, states], -1)).flatten(0, 1), events.flatten(0, 1))

    _train(module, stream_loss, 150)
    signature = {
        "inputs": _input("frame", [batch, 8]) | {"state": {"shape": [batch, 16], "fill": 0}},
        "outputs": {"heard": {"at": 0}, "next": {"at": 1, "feeds": "state"}},
    }
    # The judge hears the same room later on, so a calibration on the samples fits its frames too.
    samples, others = _recording(1400, 1)[0].split([600, 800])
    subject = Subject(module, signature, samples[:, 0], list(others), task, gate, {"outputs": outputs})
    subject = replace(subject, runs_onnx_in_half=True)
    risks = [
        Setup(subject.with_arguments(decay=decay), artifact, "slow decay", str(decay))
        for decay in (0.99, 0.998)
        for artifact in ("onnx float16", "torchscript float16", "onnx static int8")
    ]
    return replace(
        subject,
        artifacts=(*USUAL_ARTIFACTS, "onnx static int8"),
        # In real float16, rounding adds up in the state to about the default tolerance.
        checks={"onnx float16": CLOSE | gate},
        own_injuries=injuries.STREAM_INJURIES,
        risks=risks,
    )


def denoiser():
    def loss(heard, events):
        return mse_loss(heard, events.expand_as(heard))

    return _follower(8, loss, 1, harm.SIGNALS, CLOSE)


def listener():
    def loss(logits, events):
        return cross_entropy(logits, events.any(1).long())

    return _follower(2, loss, "batch", harm.DECISIONS, SAME_CLASS)


def unet():
    def scenes(count, height, width):
        regions = torch.randint(3, (count, height // 3 + 1, width // 3 + 1))
        regions = regions.repeat_interleave(3, 1).repeat_interleave(3, 2)[:, :height, :width]
        return regions[:, None] - 1 + 0.4 * torch.randn(count, 1, height, width), regions

    images, regions = scenes(16, 16, 16)
    module = _train(models.UNet(), lambda net: cross_entropy(net(images), regions), 80)
    signature = {"inputs": _input("image", ["batch", 1, "height", "width"])}
    signature["dims"] = {"height": 16, "width": 16}
    # Each size has about as many pixels as the others, so that the large ones don't drown the small ones.
    sizes = [(16, 16), (3, 3), (7, 7), (17, 31), (41, 13), (75, 101)]
    others = [scenes(8000 // (height * width), height, width)[0] for height, width in sizes]
    subject = Subject(module, signature, scenes(32, 16, 16)[0], others, harm.CLASSES, SAME_CLASS)
    risks = _size_quirks(
        subject,
        "crops by a negative half",
        "shifts odd images",
        "flips tall images",
        "blurs large images",
        "skips the bottom for tiny images",
    )
    return replace(subject, own_injuries=injuries.IMAGE_INJURIES, risks=risks)


def _tagger(length):
    def loss(net):
        before = torch.cat([sounds[:, :1], sounds[:, :-1]], 1)
        return cross_entropy(net(frames).mT, before)

    frames, sounds = _sounds(64, 16)
    module = _train(models.Tagger(), loss, 60)
    signature = {"inputs": _input("frames", ["batch", "length", 12]), "dims": {"length": length}}
    signature["outputs"] = {"logits": {"class_axis": -1}}
    others = [_sounds(1000 // size, size)[0] for size in (1, 16, 45, 300, 1000)]
    subject = Subject(module, signature, _sounds(64, 16)[0], others, harm.TAGS, SAME_CLASS)
    risks = _size_quirks(subject, "has a short cut for one frame", "thins out long inputs", "works in chunks")
    return replace(subject, own_injuries=injuries.LENGTH_INJURIES, risks=risks)


def tagger():
    """Its recipe gives only an example length, and so promises every length."""
    return _tagger(16)


def ranged_tagger():
    return _tagger({"size": 16, "min": 1, "max": 1024})


def normalizer():
    frames, sounds = _sounds(256, 1)
    module = _train(models.Normalizer(), lambda net: cross_entropy(net(frames[:, 0]), sounds[:, 0]), 30)
    samples, others = _sounds(500, 1)[0][:, 0].split([100, 400])
    signature = {"inputs": _input("frame", ["batch", 12])}
    subject = Subject(module, signature, samples, [others], harm.CLASSES, SAME_CLASS)
    subject = replace(subject, artifacts=("onnx float16", "torchscript float16"), runs_onnx_in_half=True)
    risks = []
    for gain in (1e-5, 1e-4, 3e-4, 1e-3, 30, 100, 300, 3000):
        damage = "half overflow" if gain > 1 else "half underflow"
        for artifact in subject.artifacts:
            risks.append(Setup(subject.with_arguments(gain=gain), artifact, damage, f"gain {gain}"))
    return replace(subject, risks=risks)


@torch.no_grad()
def _with_large_activations(subject, excess):
    """The same function in float32, with its largest activation at `excess` times float16's limit."""
    module, peaks = deepcopy(subject.module), []
    layer = module.bert.encoder.layer[0]
    with layer.intermediate.register_forward_hook(lambda _, __, output: peaks.append(output.max())):
        module(subject.samples)
    factor = excess * _LARGEST_HALF / peaks[0]
    layer.intermediate.dense.weight *= factor
    layer.intermediate.dense.bias *= factor
    layer.output.dense.weight /= factor
    return replace(subject, module=module)


@torch.no_grad()
def _with_small_activations(subject, factor):
    """The same function in float32, with attention's values scaled by `factor` and weights that still fit."""
    module, first = deepcopy(subject.module), 2e-4
    norm, attention = module.bert.embeddings.LayerNorm, module.bert.encoder.layer[0].attention
    norm.weight *= first
    norm.bias *= first
    attention.self.query.weight /= first
    attention.self.key.weight /= first
    # Attention's shares add up to one, so the values' bias can move to the next layer, where it fits.
    value, output = attention.self.value, attention.output.dense
    output.bias.add_(output.weight @ value.bias).mul_(first)
    value.bias.zero_()
    value.weight *= factor / first
    output.weight /= factor / first
    return replace(subject, module=module)


def bert():
    """A tiny classifier from transformers, whose loader computes in float16 if the folder is float16."""
    from transformers import BertConfig, BertForSequenceClassification

    def texts(count, length):
        topics = torch.randint(4, (count, 1))
        on_topic = 8 * topics + torch.randint(8, (count, length))
        words = on_topic.where(torch.rand(count, length) < 0.7, torch.randint(32, (count, length)))
        return TransformersSubject.tokens_of(words), topics[:, 0]

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(
        vocab_size=len(TransformersSubject.VOCABULARY), num_labels=4, hidden_act="relu", **sizes
    )
    tokens, topics = texts(256, 10)
    module = _train(BertForSequenceClassification(config), lambda net: net(tokens, labels=topics).loss, 40)
    others = [texts(100, length)[0] for length in (5, 10, 40)]
    subject = TransformersSubject(module, {}, texts(100, 10)[0], others, harm.CLASSES, SAME_CLASS)
    risks = []
    for excess in (0.5, 0.99, 1.01, 1.1, 1.5, 3):
        large = _with_large_activations(subject, excess)
        risks.append(Setup(large, "native float16", "half overflow", f"{excess} × the limit"))
    for factor in (1e-6, 1e-7, 3e-8, 1e-8, 5e-9):
        small = _with_small_activations(subject, factor)
        risks.append(Setup(small, "native float16", "half underflow", f"values × {factor}"))
    return replace(subject, artifacts=("native", "native float16"), risks=risks)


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
    subject = Subject(module, signature, tiles[::4], [tiles[1::2]], harm.CLASSES, SAME_CLASS, {"depth": 18})
    return replace(subject, artifacts=("weights float16",), is_large=True)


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
    subject = Subject(module, signature, tokens[:12], [tokens[12:]], harm.EMBEDDINGS, CLOSE)
    return replace(subject, artifacts=("weights float16",), is_large=True)


SUBJECTS = {
    make.__name__: make
    for make in (
        *(unet, tagger, ranged_tagger, denoiser, listener, linked_graphs, unlinked_graphs, bert, normalizer),
        *(classifier, segmenter, detector, encoder, decoder, streamer, autoencoder, forecaster),
        *(resnet18, minilm),
    )
}
