import json
import math

from weightsmith.recipes.recipe import read_recipe
from weightsmith.release.recorded import public, recipe_data, record_recipe, with_private_parts


def test_a_recorded_recipe_makes_the_same_jobs(tmp_path):
    arguments = {
        "text": "1.10",
        "raw": "${x}",
        "limit": -math.inf,
        "names": {0: "a", "1": "b"},
        "x": {"$float": 1},
    }
    data = {
        "source": {"path": "007"},
        "model": {"_target_": "a.B", **arguments},
        "inputs": {"z": {"shape": ["batch"]}, "a": {"shape": [1], "range": [0, 1]}},
        "dims": {"batch": 2, "length": 5},
        "artifacts": {
            "kept": {"format": "safetensors", "metadata": {"version": "1.10", "on": "no"}},
            "other": {"format": "torch", "inputs": {"z": {"shape": ["length"]}}},
        },
    }
    recipe = read_recipe("net", data, "net.yaml", tmp_path).only(["kept"])
    stored = json.dumps(record_recipe(recipe, tmp_path), allow_nan=False)
    again = read_recipe("net", recipe_data(json.loads(stored)), "manifest.json", tmp_path)
    assert repr(again.jobs) == repr(recipe.jobs)


def test_private_parts_come_back_only_where_the_rest_is_the_same(tmp_path):
    root = tmp_path / "project"
    own = {
        "paths": [f"{tmp_path}/a.pt", f"{tmp_path}/b.pt"],
        "url": "https://u:p@example.org/a b?k=1",
        "n": "2",
    }
    assert public(own, root)["url"] == "https://example.org/a b"
    recorded = {"paths": [".../a.pt", ".../c.pt"], "url": "https://example.org/a b", "n": "1"}
    expected = {"paths": [own["paths"][0], ".../c.pt"], "url": own["url"], "n": "1"}
    assert with_private_parts(recorded, own, root) == expected
