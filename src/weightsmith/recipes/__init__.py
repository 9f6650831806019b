"""From YAML files and command-line overrides to validated jobs.

- `catalog` lists a project's recipes by their file names, without reading them.
- `compose` drives the rest. It merges the files (`config_files`, `hydra_defaults`), applies the overrides
  (`overrides`, `inner_overrides`), resolves `${...}` (`interpolation`, `resolvers`, `data_files`) and expands
  `foreach` (`families`).
- `saved_configs` finishes what a recipe takes from a training run's config.
- `recipe` validates the result and makes a job for each artifact.
- `options_as_keys` reads a mistaken `--key value` as the override that was meant.
- `reads` records what a composition looked at, and `env_texts` which text came from environment variables.

`hydra_defaults`, `hydra_internals` and `resolvers` are imported only when a recipe needs them, because
importing Hydra and OmegaConf is slow.
"""
