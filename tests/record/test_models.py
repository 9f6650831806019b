"""How a script makes, loads and changes its model."""

import argparse
import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.record.conftest import trained

pytestmark = pytest.mark.slow

TRACE = "\ntorch.jit.trace(model.eval(), torch.rand(1, 4, 8)).save('net.jit')\n"
LOADED = "model = Net()\nmodel.load_state_dict(torch.load('best.pt'))\n"


def recorded_equal(repo, script, **options):
    """Record a script that ends in a trace, and hold the artifact to that with torch alone."""
    recorded = repo.record(script + TRACE, **options)
    assert recorded.verdicts == {"torchscript": "equal"}
    x = torch.rand(1, 4, 8)
    theirs, ours = (torch.jit.load(repo / each) for each in ("net.jit", "artifacts/export/net.jit"))
    torch.testing.assert_close(ours(x), theirs(x))
    return recorded


def test_arguments_from_the_checkpoint_and_the_ema_among_equal_weights(repo):
    state = repo.net(width=5, classes=2).state_dict()
    saved = {"args": argparse.Namespace(hidden=5, lr=0.1), "rest": {"classes": 2}}
    repo.save(saved | {"raw": state, "ema": {name: value.clone() for name, value in state.items()}})
    script = """
checkpoint = torch.load("best.pt", weights_only=False)
args, key = checkpoint["args"], "ema"
model = Net(args.hidden, **checkpoint["rest"])
model.load_state_dict(checkpoint[key])
"""
    recipe = recorded_equal(repo, script).recipe
    assert recipe["source"] == {"path": "best.pt", "weights": "ema"}
    assert recipe["model"] == {
        "_target_": "net.Net",
        "_kwargs_": {"_checkpoint_": "rest"},
        "width": {"_checkpoint_": "args/hidden"},
    }


def test_a_value_that_a_config_has_by_chance_is_not_taken_from_it(repo):
    repo.save(repo.net(width=6, classes=6).state_dict())
    repo.write("run.yaml", "width: 6\nclasses: 6\nslope: 0.1\n")
    script = """
import types, yaml
def make(options, outputs):
    return Net(width=6, classes=outputs, slope=options.slope)
config = types.SimpleNamespace(**yaml.safe_load(open("run.yaml")))
model = make(config, config.classes)
model.load_state_dict(torch.load("best.pt"))
"""
    assert recorded_equal(repo, script).recipe["model"] == {
        "_target_": "net.Net",
        "width": 6,
        "classes": "${file:run.yaml,classes}",
        "slope": "${file:run.yaml,slope}",
    }


def test_merged_and_overridden_configs_and_an_assignment_keep_their_origins(repo):
    repo.save(repo.net().state_dict())
    repo.write("train.json", json.dumps({"model": {"width": 8, "kernel": 3, "classes": 3}, "names": "abc"}))
    repo.write("deploy.json", json.dumps({"model": {"kernel": 3}, "slope": 0.1}))
    script = """
import sys
train = json.load(open("train.json"))
deploy = json.load(open("deploy.json"))
train["model"]["width"] = int(sys.argv[0] and 8)
model = Net(**{**train["model"], **deploy["model"], "classes": len(train["names"])})
model.load_state_dict(torch.load("best.pt"))
model.slope = deploy["slope"]
"""
    recorded = recorded_equal(repo, script)
    kernel = "${file:deploy.json,model.kernel}"
    assert recorded.recipe["model"] == {"_target_": "net.Net", "classes": 3, "kernel": kernel}
    assert "computes classes from train.json" in recorded.marks("NOTE")
    assert recorded.recipe["prepare"] == [
        {"_target_": "weightsmith.set_attributes", "slope": "${file:deploy.json,slope}"}
    ]


def test_a_hydra_program_and_torchs_own_quantizer(repo):
    repo.save(repo.net(width=6).state_dict())
    repo.write("configs/main.yaml", "n: 3\nmodel: {_target_: net.Net, width: 6, classes: '${n}'}\n")
    recorded = repo.record("""
        import hydra

        @hydra.main(config_path="configs", config_name="main", version_base=None)
        def main(config):
            model = hydra.utils.instantiate(config.model).eval()
            model.load_state_dict(torch.load("best.pt"))
            model = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
            torch.jit.trace(model, torch.rand(1, 4, 8)).save("net.jit")

        if __name__ == "__main__":
            main()
    """)
    assert recorded.recipe["model"] == {"_target_": "net.Net", "_kwargs_": "${file:configs/main.yaml,model}"}
    assert recorded.verdicts == {"torchscript": "equal"}


def test_prefixes_renames_and_unused_tensors(repo):
    state = {
        f"student.{name}".replace(".norm.", ".bn."): value for name, value in repo.net().state_dict().items()
    }
    save_file(
        state | {"student.aux.weight": torch.rand(3), "loss.scale": torch.rand(2)}, repo / "best.safetensors"
    )
    script = """
from safetensors.torch import load_file
state = load_file("best.safetensors")
state = {k[8:].replace("bn.", "norm."): v for k, v in state.items() if k.startswith("student.")}
model = Net()
model.load_state_dict(state, strict=False)
"""
    recipe = recorded_equal(repo, script).recipe
    assert recipe["source"] == {
        "path": "best.safetensors",
        "strip_prefix": "student.",
        "rename": [{"pattern": r"^bn\.", "to": "norm."}],
    }
    assert recipe["load"] == {"allow_unexpected": ["aux.*"]}


TOOLS = """
from torch import nn

class Scaled(nn.Module):
    def __init__(self, scale, inner):
        super().__init__()
        self.scale, self.inner = scale, inner

    def forward(self, x):
        return self.inner(x) * self.scale

def shift(layer, by):
    layer.bias.data += by
    return layer

def transplant(new, old):
    new.load_state_dict({k: -v for k, v in old.state_dict().items() if "var" not in k}, strict=False)

def load(path):
    import numpy, torch, net
    model = net.Net()
    model.load_state_dict({name: torch.from_numpy(value) for name, value in numpy.load(path).items()})
    return model
"""


def test_methods_functions_assignments_and_a_wrapper_become_prepare(repo):
    repo.write("tools.py", TOOLS)
    net = repo.net()
    net.head = trained(torch.nn.Linear(8, 5))
    repo.save(net.state_dict())
    script = """
import copy, tools
model = Net()
model.head = nn.Linear(8, 5)
model.load_state_dict(torch.load("best.pt"))
model = copy.deepcopy(model)
model.sharpen(3.0)
tools.shift(model.conv, by=0.5)
model.slope = 0.3
model.conv.tag = "first"
model.head = nn.Sequential(model.head, nn.Softmax(1))
model = tools.Scaled(2, model)
"""
    recipe = recorded_equal(repo, script).recipe
    assert recipe["model"] == {
        "_target_": "weightsmith.set_attributes",
        "_args_": [{"_target_": "net.Net"}],
        "head": {"_target_": "torch.nn.Linear", "in_features": 8, "out_features": 5},
    }
    softmax = {"_target_": "torch.nn.Softmax", "dim": 1}
    assert recipe["prepare"] == [
        {"_method_": "sharpen", "factor": 3.0},
        {"_target_": "tools.shift", "layer": {"_model_": "conv"}, "by": 0.5},
        {
            "_target_": "weightsmith.set_attributes",
            "_args_": [{"_model_": "."}],
            "head": {"_target_": "torch.nn.Sequential", "_args_": [{"_model_": "head"}, softmax]},
            "slope": 0.3,
            "conv.tag": "first",
            "_new_": True,
        },
        {"_target_": "tools.Scaled", "scale": 2, "inner": {"_model_": "."}},
    ]


def test_a_model_that_is_filled_from_another(repo):
    repo.write("tools.py", TOOLS)
    repo.save(repo.net().state_dict())
    script = "import tools\n" + LOADED + "old, model = model, Net(slope=0.2)\ntools.transplant(model, old)"
    (step,) = recorded_equal(repo, script).recipe["prepare"]
    assert step == {
        "_target_": "tools.transplant",
        "new": {"_target_": "net.Net", "slope": 0.2},
        "old": {"_model_": "."},
        "_result_": "new",
    }


def test_a_function_that_loads_in_its_own_way_is_the_source(repo):
    repo.write("tools.py", TOOLS)
    np.savez(repo / "best.npz", **repo.net().state_dict())
    recipe = recorded_equal(repo, "import tools\nmodel = tools.load('best.npz')").recipe
    assert (recipe["source"], recipe["model"]) == ("model", {"_target_": "tools.load", "path": "best.npz"})


def test_a_pickled_model_and_one_of_its_parts(repo):
    repo.append("net.py", "class Odd(Net):\n    def __init__(self, n):\n        super().__init__(n + 1)\n")
    repo.write("train.py", "import torch, net\ntorch.save({'model': net.Odd(7)}, 'best.pt')")
    repo.run("python", "train.py")
    recorded = recorded_equal(repo, "model = torch.load('best.pt', weights_only=False)['model'].conv")
    assert recorded.recipe["call"] == "conv"
    assert "runs its code" in recorded.marks("NOTE")


def test_a_pickled_model_that_shows_its_arguments_is_not_unpickled_by_the_recipe(repo):
    source = """
        import torch
        class Small(torch.nn.Module):
            def __init__(self, width):
                super().__init__()
                self.conv = torch.nn.Conv1d(4, width, 1)
            def forward(self, x):
                return self.conv(x)
    """
    repo.write("small.py", source)
    repo.write("train.py", "import torch, small\ntorch.save(small.Small(5), 'best.pt')")
    repo.run("python", "train.py")
    recipe = recorded_equal(repo, "model = torch.load('best.pt', weights_only=False)").recipe
    assert (recipe["source"], recipe["model"]["_target_"]) == ({"path": "best.pt"}, "small.Small")


DEFINITIONS = """
SCALE = 3
class Tiny(nn.Conv1d):
    def __init__(self, sizes):
        assert isinstance(sizes, tuple)
        super().__init__(*sizes, 1)
    def forward(self, x):
        return super().forward(x) * SCALE
"""


def test_a_class_of_a_script_that_does_its_work_on_import_is_copied(repo):
    repo.save(trained(torch.nn.Conv1d(4, 2, 1)).state_dict())
    script = (
        "open('runs', 'a').write('x')\nmodel = Tiny((4, 2))\nmodel.load_state_dict(torch.load('best.pt'))"
    )
    model = recorded_equal(repo, DEFINITIONS + script).recipe["model"]
    assert model == {
        "_target_": "export_model.Tiny",
        "sizes": {"_target_": "builtins.tuple", "_args_": [[4, 2]]},
    }
    assert (repo / "runs").read_text() == "x"
    assert "json" not in (repo / "export_model.py").read_text()


def test_a_module_with_a_main_guard_is_imported_and_gets_one_recipe_for_each_model(repo):
    repo.save(trained(torch.nn.Conv1d(4, 2, 1)).state_dict(), "tiny.pt")
    repo.save(repo.net().state_dict())
    repo.write("src/extra.py", "from net import Net\nclass Extra(Net): pass")
    repo.write("tools/__init__.py", "")
    main = """
if __name__ == "__main__":
    sys.path.insert(0, "src")
    from extra import Extra
    for model, file in ((Tiny((4, 2)), "tiny.pt"), (Extra(), "best.pt")):
        model.load_state_dict(torch.load(file))
        torch.jit.trace(model.eval(), torch.rand(1, 4, 8))  .save(file + ".jit")
    sys.exit(0)
"""
    definitions = DEFINITIONS.replace("assert isinstance(sizes, tuple)", "")
    repo.write("tools/ship.py", f"import sys, torch\nfrom torch import nn\n{definitions}{main}")
    recorded = repo.record_command("-u", "-m", "tools.ship", name="ship")
    assert recorded.recipe["model"] == {"_target_": "tools.ship.Tiny", "sizes": [4, 2]}
    assert "extra.Extra" in (repo / "recipes/ship_extra.yaml").read_text()
    assert recorded.output.count("\nequal ") == 2
    assert "up to date" in repo.doit().output


def test_a_script_can_still_compile_its_own_classes(repo):
    """torch.jit.script looks for a class's names in its caller's frame, by a private argument."""
    repo.save(repo.net().state_dict())
    script = """
@torch.jit.script
class Counter:
    def __init__(self):
        self.total = torch.zeros(1)
"""
    recorded_equal(repo, script + LOADED)


def test_a_library_model_keeps_its_token_out_of_the_recipe(repo):
    import transformers

    config = transformers.BertConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, vocab_size=30
    )
    transformers.BertForSequenceClassification(config).save_pretrained(repo / "bert")
    repo.write("ids.json", json.dumps([[1, 5, 7, 2]]))
    secret = "hf_0123456789abcdefghijklmnop"
    recorded = repo.record(
        """
        import os, transformers
        auto = transformers.AutoModelForSequenceClassification
        model = auto.from_pretrained("bert", token=os.environ["MY_TOKEN"])
        ids = torch.tensor(json.load(open("ids.json")))
        model(input_ids=ids, attention_mask=torch.ones_like(ids))
        """,
        env={"MY_TOKEN": secret},
    )
    assert (
        recorded.recipe["model"]["_target_"]
        == "transformers.AutoModelForSequenceClassification.from_pretrained"
    )
    assert recorded.recipe["model"]["token"] == "${oc.env:MY_TOKEN}"
    assert recorded.verdicts == {"onnx": "equal"}
