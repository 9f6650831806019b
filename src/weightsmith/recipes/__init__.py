"""From YAML files and overrides to validated jobs."""
