"""A script's own mistakes, what a recipe can't say, and what `record` refuses."""

import sys

import pytest
import torch

slow = pytest.mark.slow
TRACE = "\ntorch.jit.trace(model, torch.rand(2, 4, 8), check_trace=False).save('net.jit')\n"
LOADED = "model = Net().eval()\nmodel.load_state_dict(torch.load('best.pt'))\n"


@slow
@pytest.mark.parametrize(
    "loading", ["state = torch.load('best.pt')", "model.load_state_dict(torch.load('best.pt'), strict=False)"]
)
def test_weights_that_are_never_loaded_are_loaded_by_the_recipe(repo, loading):
    net = repo.net()
    repo.save({f"module.{name}": value for name, value in net.state_dict().items()})
    recorded = repo.record(f"model = Net().eval()\n{loading}{TRACE}", code=1)
    assert "the weights were never loaded" in recorded.marks("MISTAKE")
    assert ("strict=False at export.py:7" in recorded.output) == ("strict" in loading)
    assert recorded.verdicts == {"torchscript": "differs"}
    x = torch.rand(2, 4, 8)
    torch.testing.assert_close(torch.jit.load(repo / "artifacts/export/net.jit")(x), net(x))


@slow
def test_a_random_layer_that_strict_false_hides_is_not_published(repo):
    repo.save({name: value for name, value in repo.net().state_dict().items() if "head" not in name})
    recorded = repo.record(LOADED.replace("))\n", "), strict=False)\n") + TRACE, code=1)
    assert "(head.weight, head.bias) are missing from best.pt, and strict=False" in recorded.marks("MISTAKE")
    assert "random-values" in recorded.output
    assert not repo.artifacts()


@slow
def test_a_forgotten_eval(repo):
    repo.save(repo.net().state_dict())
    recorded = repo.record(LOADED.replace(".eval()", "") + TRACE, code=1)
    assert "training mode at export.py:9, which changes what its layers compute (norm)" in recorded.marks(
        "MISTAKE"
    )
    assert "prepare" not in recorded.recipe
    assert recorded.verdicts == {"torchscript": "differs"}


@slow
@pytest.mark.parametrize(
    ("script", "key", "reason"),
    [
        (LOADED + "model.head.weight.data[0, 0] += 1", "prepare", "changes head.weight after loading"),
        (LOADED + "model.register_forward_hook(lambda *call: call[2] * 2)", "prepare", "other hooks"),
        (LOADED + "model.head.load_state_dict(torch.load('head.pt'))", "prepare", "loads more weights"),
        (
            LOADED.replace("Net()", "Net(slope=__import__('fractions').Fraction(1, 8))")
            + "model.slope = 0.1",
            "model",
            "a Fraction",
        ),
        (
            "state = torch.load('best.pt')\nstate['head.bias'] *= 2\nmodel = Net().eval()\n"
            "model.load_state_dict(state)",
            "prepare",
            "head.bias are not those of best.pt",
        ),
    ],
)
def test_what_cannot_be_said_is_a_marked_gap_that_does_not_build(repo, script, key, reason):
    repo.save(repo.net().state_dict())
    repo.save(repo.net(seed=2).head.state_dict(), "head.pt")
    recorded = repo.record(script + TRACE, code=1)
    assert reason in recorded.marks("TODO")
    assert "???" in recorded.recipe[key]
    assert key in repo.doit(ok=False).output
    assert not repo.artifacts()


@slow
@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (TRACE + "raise ValueError('late')", "export.py failed with exit status 1"),
        (TRACE + "import sys; sys.exit(3)", "export.py failed with exit status 3"),
        (TRACE + "import os; os._exit(0)", "ended its process by force"),
        ("print(model)", "neither saved nor exported"),
        ("torch.save(model.half().state_dict(), 'best.pt')", "replaced best.pt after loading it"),
    ],
)
def test_a_script_that_fails_or_gives_nothing_leaves_no_project(repo, ending, message):
    repo.save(repo.net().state_dict())
    assert message in repo.record(LOADED + ending, code=2).output
    assert not any((repo / name).exists() for name in ("recipes", "dodo.py", "conf", "samples"))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("recipes/Export.yml", "exists, and is not replaced"),
        ("dodo.py", "there is a dodo.py here already"),
        ("conf/config.yaml", "is not Weightsmith's"),
    ],
)
def test_the_users_files_are_refused_before_the_script_runs(repo, file, message):
    repo.write(file, "mine: 1\n")
    assert message in repo.record("open('ran', 'w')", code=2).output
    assert not (repo / "ran").exists()
    assert (repo / file).read_text() == "mine: 1\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "watches a Python script"),
        (["--", "bash", "export.sh"], "watches a Python script"),
        (["--", sys.executable, "-c", "pass"], "needs the script's file"),
        ([sys.executable, "absent.py", "--name", "x"], "there is no file absent.py"),
        (["--name", "a b", "--", sys.executable, "net.py"], "can't name a recipe"),
        (["--", sys.executable, "-S", "-E", "net.py"], "can't import weightsmith"),
    ],
)
def test_a_command_that_cannot_be_recorded(repo, words, message):
    run = repo.weightsmith("record", *words, ok=False)
    assert (run.code, message in run.output) == (2, True), run.output
