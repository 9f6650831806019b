"""The files that `weightsmith init` writes.

- `project_files` writes dodo.py and the settings, and `json_schema` the schemas for editors.
- `kinds` writes the first recipe for a model that a kind recognizes, and `recipe` for any other checkpoint.
- `fitting` fits a kind's artifacts to the model's type and size.
- `model` writes the `model` key of any other recipe. It reads the user's source through `project_code`, and
  `constructor` holds that beside a pickled module.
"""
