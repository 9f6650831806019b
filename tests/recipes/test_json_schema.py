import jsonschema
import pytest
import yaml

from tests.project import REPOSITORY
from weightsmith.scaffold.json_schema import recipe_schema, settings_schema


@pytest.mark.parametrize("file", sorted((REPOSITORY / "recipes").glob("*.yaml")), ids=lambda file: file.name)
def test_the_example_recipes_are_valid(file):
    assert not list(jsonschema.Draft7Validator(recipe_schema()).iter_errors(yaml.safe_load(file.read_text())))


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("artifacts: {a: {format: onnx, opset: '${project.vars.opset}', dtype: fp16}}", True),
        ("artifacts: {a: {format: a-plugin, level: 3}}", True),
        ("artifacts: {a: {format: torch, opset: 11}}", False),
        ("artifacts: {a: {dtpye: float16}}", False),
        ("artifacts: {a: {prune: {sparsity: 90}}}", False),
        ("source: {pth: a}", False),
        ("sorce: model", False),
    ],
)
def test_the_recipe_schema_tells_right_from_wrong(text, is_valid):
    jsonschema.Draft7Validator.check_schema(recipe_schema())
    assert jsonschema.Draft7Validator(recipe_schema()).is_valid(yaml.safe_load(text)) == is_valid


def test_the_settings_schema_tells_right_from_wrong():
    validator = jsonschema.Draft7Validator(settings_schema())
    assert validator.is_valid({"project": {"cache": {"max_size": "5GB"}}, "release": {"version": 1.1}})
    assert not validator.is_valid({"project": {"cahce": {}}})
