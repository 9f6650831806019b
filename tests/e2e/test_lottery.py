import json

import pytest
import torch

import weightsmith

CHECKPOINTS = {"lottery": "ticket.pt", "lottery-embedded": "embedded.pt", "lottery-soft": "soft.pt"}


@pytest.mark.slow
def test_the_tickets_build_small_keep_their_accuracy_and_convert_back(project):
    project.copy_examples(*CHECKPOINTS)
    run = project.doit(*CHECKPOINTS)
    assert len(run.outcomes) == 5
    assert "% zeros" in run.output
    for recipe, file in CHECKPOINTS.items():
        manifest = project.manifest(f"{recipe}:sparse")
        trained = torch.load(project / f"examples/lottery/{file}")["accuracy"]
        assert manifest["checks"]["metric"]["artifact"] == trained > 0.97
        sparsity = manifest["details"]["sparsity"]
        assert sparsity["sparsity"] > 0.85
        assert sparsity["size"] < 0.18 * sparsity["dense_size"]
    files = project.artifacts()
    assert files["lottery/sparse.sparse.safetensors"] == files["lottery-embedded/sparse.sparse.safetensors"]
    assert project.manifest("lottery:m2m")["checks"]["convolutions"] == {"run": 5}

    sparse = project / "artifacts/lottery/sparse.sparse.safetensors"
    masks = torch.load(project / "examples/lottery/mask.pt")
    ticket = torch.load(project / "examples/lottery/ticket.pt")["model"]
    for name, mask in masks.items():
        ticket[name.replace("-", ".")] *= mask
    torch.testing.assert_close(weightsmith.load(sparse), ticket, rtol=0, atol=0)
    project.weightsmith("convert", sparse, "dense.pt")
    project.weightsmith("diff", sparse, "dense.pt")
    assert json.loads(project.weightsmith("inspect", sparse, "--json").output)["container"] == "sparse"


def test_a_changed_mask_rebuilds_the_artifact(project):
    torch.save({"fc.weight": torch.ones(4, 4)}, project / "net.pt")
    source = {"path": "net.pt", "mask": {"path": "mask.pt"}}
    project.recipe("net", {"source": source, "artifacts": {"s": {"format": "sparse"}}})
    for mask in (torch.eye(4), 1 - torch.eye(4)):
        torch.save({"fc-weight": mask}, project / "mask.pt")
        assert project.doit().outcomes == {"net:s": "built"}
        assert torch.equal(
            weightsmith.load(project / "artifacts/net/s.sparse.safetensors")["fc.weight"], mask
        )
