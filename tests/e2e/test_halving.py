"""Stripped and halved checkpoints, through real doit and weightsmith processes."""

import json

import onnxruntime
import pytest
import torch

from examples.voice import Synthesizer


def test_convert_gives_doits_bytes_without_a_heavy_import(project):
    def save(epoch, moment):
        state = {"module.fc.weight": torch.linspace(0, 1, 9)}
        optimizer = {"state": {0: {"exp_avg": torch.full([9], moment)}}, "param_groups": []}
        torch.save({"model": state, "optimizer": optimizer, "epoch": epoch}, project / "last.ckpt")

    half = {"format": "torch", "dtype": "float16", "envelope": {"weights": "model", "copy": ["epoch"]}}
    project.recipe("net", {"source": {"path": "last.ckpt"}, "artifacts": {"half": half}})
    save(epoch=1, moment=0.1)
    project.doit()
    manifest = project.manifest("net:half")
    assert manifest["dropped"]["entries"] == ["optimizer"] and manifest["details"]["cast"]["overflow"] == 0
    save(epoch=1, moment=0.2)
    assert "built" not in project.doit().outcomes.values()
    save(epoch=2, moment=0.2)
    assert project.doit().outcomes == {"net:half": "built"}

    keys = ["dtype=fp16", "envelope.weights=model", "envelope.copy=epoch"]
    run = project.weightsmith("convert", "last.ckpt", "half.pt", *keys, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in run.output.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "hydra", "omegaconf", "doit", "rich"}
    assert "wrote half.pt" in run.output
    assert (project / "half.pt").read_bytes() == project.artifacts()["net/half.pt"]
    assert torch.load(project / "half.pt")["epoch"] == 2
    assert "Did you mean" in project.weightsmith("convert", "last.ckpt", "a.pt", "dtyp=a", ok=False).output


@pytest.mark.slow
def test_the_voice_example_is_what_bert_vits2_loads(project):
    project.copy_examples("voice")
    run = project.doit("voice")
    assert run.outcomes == {f"voice:{name}": "built" for name in ("release", "half", "whole", "parts")}
    assert "warning" not in run.output
    model = Synthesizer(**json.loads((project / "examples/voice/config.json").read_bytes())["model"])
    source = torch.load(project / "examples/voice/G_8000.pth")["model"]
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4, betas=(0.8, 0.99), eps=1e-9)
    for file, dtype in (("G_8000_release.pth", torch.float32), ("G_8000_release_half.pth", torch.float16)):
        release = torch.load(project / "artifacts/voice" / file)
        expected = {name: value.to(dtype) for name, value in source.items() if not name.startswith("enc_q.")}
        assert len(expected) < len(source)
        torch.testing.assert_close(release.pop("model"), expected, rtol=0, atol=0)
        assert release == {"iteration": 0, "learning_rate": 0.0001, "optimizer": optimizer.state_dict()}
    assert 0 < project.manifest("voice:half")["checks"]["outputs"]["error"] < 0.01

    def run_graph(file, **inputs):
        session = onnxruntime.InferenceSession(project / "artifacts/voice" / file)
        return [
            torch.from_numpy(each) for each in session.run(None, {n: x.numpy() for n, x in inputs.items()})
        ]

    model.load_state_dict(source)
    phonemes, speaker = torch.tensor([[1, 5, 2]]), torch.tensor([1])
    with torch.no_grad():
        audio, voice = model.infer(phonemes, speaker, noise_scale=0)[0], model.emb_g(speaker)[..., None]
        latent = model.flow(run_graph("parts/encoder.onnx", phonemes=phonemes)[0], voice, reverse=True)
    torch.testing.assert_close(run_graph("whole.onnx", phonemes=phonemes, speaker=speaker), [audio])
    torch.testing.assert_close(run_graph("parts/decoder.onnx", latent=latent, voice=voice), [audio])
