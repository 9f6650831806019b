# yaml-language-server: $schema=config.schema.json
# Settings for all recipes. Override one for a single command: doit project.artifacts_dir=out
project:
  artifacts_dir: artifacts
  code: [.]
