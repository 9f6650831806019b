"""Models with `torch.stft` and `torch.istft`. onnxruntime runs each file, and torch is the oracle."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.staging import Staged

slow = pytest.mark.slow
# For both transforms.
SETTINGS = {
    "usual": {},
    "not centred": {"center": False, "window": "hamming"},
    "short window": {"win_length": 21},
    "normalized": {"normalized": True, "window": "kaiser"},
    "odd": {"n_fft": 31, "hop_length": 7, "window": "blackman"},
    "no window": {"window": None, "hop_length": 32},
    "both sides": {"onesided": False, "hop_length": None, "window": "bartlett"},
}
LENGTHS = {"none": lambda n: None, "own": lambda n: n, "shorter": lambda n: 50, "longer": lambda n: n + 60}


def assigned(z, mask):
    z = z.clone()
    z[:, :3] = 0
    z[:, 4] *= 2j
    z *= mask
    return z


def filled(z, mask):
    result = torch.zeros(z.shape, dtype=torch.complex64) + torch.zeros_like(z)
    result[:, :9] = z[:, :9]
    return result * mask.to(z.dtype) + mask.type(torch.complex64) * torch.ones_like(z)


def masked_parts(z, mask):
    return torch.view_as_complex(torch.view_as_real(z) * mask[..., None])


def rearranged(z, mask):
    low, high = (z.unsqueeze(1) * mask[:, None]).split([5, z.shape[1] - 5], dim=2)
    return functional.pad(torch.cat([low.conj(), -high], 2)[:, :, :-1], [0, 0, 0, 1]).sum(1)


SPECTRA = {
    "product": lambda z, mask: z * mask,
    "view_as_complex": masked_parts,
    "polar": lambda z, mask: torch.polar(z.abs() * mask, z.angle()),
    "complex": lambda z, mask: torch.complex(z.real * mask, z.imag),
    "exp": lambda z, mask: mask * torch.exp(1j * torch.atan2(z.imag, z.real)) * z.abs(),
    "sum": lambda z, mask: 1 - z * (mask.cos() + 1j * mask.sin()),
    "quotient": lambda z, mask: (z / (mask + 2j)).to(torch.complex64) + 1 / (2 + 1j * mask) + z**2 / 9,
    "assigned": assigned,
    "filled": filled,
    "rearranged": rearranged,
    "no rule": lambda z, mask: torch.fft.ifft(torch.fft.fft(z * mask, dim=1), dim=1) * 2,
}


class Enhancer(nn.Module):
    def __init__(self, settings="usual", length="own", spectrum="product", n_fft=32):
        super().__init__()
        self.settings = {"n_fft": n_fft, "hop_length": n_fft // 4, "window": "hann"} | SETTINGS[settings]
        self.length, self.spectrum = length, spectrum
        n_fft = self.settings["n_fft"]
        bins = n_fft // 2 + 1 if self.settings.get("onesided", True) else n_fft
        self.mask = nn.Conv1d(bins, bins, 1, groups=1 if n_fft < 100 else bins)

    def forward(self, wav):
        settings = dict(self.settings)
        if settings["window"]:
            make_window = getattr(torch, f"{settings['window']}_window")
            settings["window"] = make_window(settings.get("win_length", settings["n_fft"]))
        z = torch.stft(wav, **settings, return_complex=True)
        z = SPECTRA[self.spectrum](z, self.mask(z.abs()).sigmoid())
        return torch.istft(z, **settings, length=LENGTHS[self.length](wav.shape[-1]))


def export(root, arguments, size=96, **options):
    recipe = {
        "source": "model",
        "model": {"_target_": f"{__name__}.Enhancer", **arguments},
        "inputs": {"wav": {"shape": ["batch", "time"], "range": [-1, 1]}},
        "dims": {"time": size},
        "artifacts": {"it": {"format": "onnx", "exporter": "torchscript"} | options},
    }
    return Staged(root, recipe)


def assert_right(staged, shapes=((1, 96), (3, 64), (2, 131)), tolerance=1e-5):
    session = onnxruntime.InferenceSession(staged.path)
    for shape in shapes:
        wav = torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
        expected = staged.materials.model().module(wav).detach().numpy()
        (found,) = session.run(None, {"wav": wav.numpy()})
        assert found.shape == expected.shape
        assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


@slow
@pytest.mark.parametrize("settings", SETTINGS)
def test_each_setting_is_right_at_any_batch_and_length(tmp_path, settings):
    assert_right(export(tmp_path, {"settings": settings, "length": "none"}))


@pytest.mark.parametrize("length", ["own", "shorter", "longer"])
def test_length_trims_and_pads(tmp_path, length):
    assert_right(export(tmp_path, {"settings": "not centred", "length": length}, opset=11))


@slow
@pytest.mark.parametrize("spectrum", list(SPECTRA)[1:-1])
def test_ways_to_make_the_spectrum(tmp_path, spectrum):
    assert_right(export(tmp_path, {"spectrum": spectrum}))


@slow
@pytest.mark.parametrize("arguments", [{"spectrum": "exp"}, {"settings": "odd", "length": "none"}], ids=str)
def test_dynamo_is_right_at_any_batch_and_length(tmp_path, arguments):
    assert_right(export(tmp_path, arguments, exporter="dynamo"))


@slow
def test_other_complex_functions_are_left_to_dynamo(tmp_path):
    staged = export(tmp_path, {"spectrum": "no rule"}, exporter="auto")
    assert staged.details["exporter"] == "dynamo"
    assert_right(staged, tolerance=1e-4)


def test_the_basis_is_not_stored(tmp_path):
    staged = export(tmp_path, {"n_fft": 400}, size=1600, dynamic=False)
    assert_right(staged, [(1, 1600)])
    assert staged.path.stat().st_size < 100_000


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"quantize": "static"}], ids=str)
def test_the_transforms_survive_float16_and_int8(tmp_path, options):
    staged = export(tmp_path, {"spectrum": "polar"}, check={"tolerance": 0.03}, **options)
    staged.check()
    graph = onnx.load(staged.path).graph
    quantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    assert not any(node.input[0] in quantized for node in graph.node if node.op_type == "MatMul")
