"""Scripts that write weights files."""

import pytest
import torch
from safetensors import safe_open

from tests.record.conftest import trained

pytestmark = pytest.mark.slow


def test_drops_casts_and_an_envelope_with_a_fresh_optimizer(repo):
    repo.save(
        {
            "model": repo.net().state_dict(),
            "step": 0,
            "names": ["a", "b"],
            "optimizer": {"state": {}, "param_groups": []},
        }
    )
    recorded = repo.record("""
        checkpoint = torch.load("best.pt")
        optimizer = torch.optim.AdamW(Net().parameters(), 2e-4, betas=(0.8, 0.99))
        state = {k: v if "norm" in k else v.half() for k, v in checkpoint["model"].items() if "head" not in k}
        names = checkpoint["names"]
        torch.save({"model": state, "step": 0, "names": names, "optimizer": optimizer.state_dict()}, "tmp")
        import os
        os.replace("tmp", "small.pth")
    """)
    assert recorded.recipe["artifacts"] == {
        "half": {
            "format": "torch",
            "file": "small.pth",
            "drop": ["head.*"],
            "dtype": "float16",
            "keep_dtype": ["norm.*"],
            "envelope": {
                "weights": "model",
                "copy": ["names"],
                "set": {"step": 0},
                "optimizer": {"_target_": "torch.optim.AdamW", "lr": 0.0002, "betas": [0.8, 0.99]},
            },
        }
    }
    assert recorded.verdicts == {"half": "equal"}
    theirs, ours = (torch.load(repo / each) for each in ("small.pth", "artifacts/export/small.pth"))
    assert ours.pop("names") == theirs.pop("names")
    assert ours.pop("optimizer") == theirs.pop("optimizer")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_safetensors_of_a_loaded_model_are_checked_with_its_call(repo):
    repo.save({"state_dict": {f"net.{name}": value for name, value in repo.net().state_dict().items()}})
    recorded = repo.record("""
        from safetensors.torch import save_file
        model = Net().eval()
        model.load_state_dict({k[4:]: v for k, v in torch.load("best.pt")["state_dict"].items()})
        model(torch.randn(2, 4, 8))
        save_file(model.bfloat16().state_dict(), "net.safetensors", {"licence": "mit"})
    """)
    assert recorded.recipe["source"] == {"path": "best.pt", "weights": "state_dict", "strip_prefix": "net."}
    assert recorded.verdicts == {"safetensors": "equal"}
    assert "ok, error" in recorded.output
    assert safe_open(repo / "artifacts/export/net.safetensors", "pt").metadata()["licence"] == "mit"


def test_removed_weight_norm_becomes_fold(repo):
    make = "nn.Sequential(nn.utils.weight_norm(nn.Conv1d(4, 8, 3)), nn.Conv1d(8, 1, 1))"
    with pytest.warns(FutureWarning):
        repo.save(trained(eval(make, {"nn": torch.nn})).state_dict())
    recorded = repo.record(f"""
        model = {make}
        model.load_state_dict(torch.load("best.pt"))
        nn.utils.remove_weight_norm(model[0])
        torch.save(model.state_dict(), "plain.pt")
    """)
    assert recorded.recipe["source"]["fold"] == ["weight_norm"]
    assert recorded.verdicts == {"weights": "equal"}


def test_halved_integers_are_the_scripts_mistake(repo):
    repo.save(repo.net().state_dict())
    recorded = repo.record(
        "torch.save({k: v.half() for k, v in torch.load('best.pt').items()}, 'h.pt')", code=1
    )
    assert "casts integers to float16 too (norm.num_batches_tracked)" in recorded.marks("MISTAKE")
    assert recorded.verdicts == {"half": "differs"}


def test_changed_weights_get_a_mark_and_no_artifact(repo):
    repo.save(repo.net().state_dict())
    recorded = repo.record(
        """
        state = torch.load("best.pt")
        state["head.weight"][1, 2] = 0
        torch.save(state, "edited.pt")
        """,
        code=1,
    )
    assert "edited.pt, which is saved at export.py:9, has no artifact: its head.weight" in recorded.marks(
        "TODO"
    )
    repo.doit(ok=False)
    assert not repo.artifacts()


def test_an_entry_that_a_recipe_cannot_hold_is_marked_and_differs(repo):
    repo.save(repo.net().state_dict())
    recorded = repo.record(
        "torch.save({'w': torch.load('best.pt'), 'mean': torch.rand(3)}, 'out.pt')", code=1
    )
    assert "the entry 'mean' of out.pt is left out" in recorded.marks("TODO")
    assert "the entry 'mean'" in recorded.output.split("\ndiffers")[1]


def test_entries_follow_the_checkpoint_that_they_came_from_or_are_marked(repo):
    def train(classes):
        repo.save({"net": repo.net(classes=classes).state_dict(), "cfg": {"classes": classes}, "epoch": 3})

    train(4)
    repo.write("config.json", '{"classes": 4}')
    recorded = repo.record(
        """
        config, saved = json.load(open("config.json")), torch.load("best.pt")
        entries = {"w": saved["net"], "n": saved["cfg"]["classes"], "next": saved["epoch"] + 1}
        torch.save(entries, "out.pt", _use_new_zipfile_serialization=False)
        """,
        code=1,
    )
    assert "computes next from best.pt" in recorded.marks("TODO")
    assert "zip format" in recorded.marks("NOTE")
    train(7)
    assert "sha256" in repo.doit(ok=False).output
    repo.doit("export.source.sha256=null")
    assert torch.load(repo / "artifacts/export/out.pt")["n"] == 7


def test_credentials_stay_out_of_the_project(repo):
    repo.save(repo.net().state_dict())
    token, url = "hf_0123456789abcdefghijklmnop", "postgres://bob:hunter2fake@db/x"
    script = """
        import os, sys
        args = {"hf_token": sys.argv[1], "db": os.environ["DB"], "pad_token": "<pad>"}
        torch.save({"w": torch.load("best.pt"), "args": args}, "out.pt")
    """
    recorded = repo.record(script, token, env={"DB": url}, code=1)
    written = recorded.recipe["artifacts"]["weights"]["envelope"]["set"]["args"]
    assert written == {"hf_token": "???", "db": "${oc.env:DB}", "pad_token": "<pad>"}
    assert token not in recorded.text + recorded.output
