"""Assembling, verifying and reproducing releases, and the HTML report.

assemble/, verify/, reproduce/ and report/ each do one of those jobs, and share these modules:

- manifest.py: the types of a release's manifest.json, and the names of its files.
- recorded.py: recipes and overrides as a release records them, without absolute paths or secrets.
- inputs.py: the sources, code, data and libraries that a recipe's artifacts were made from.
- origins.py: the licences and the cards of a recipe's source. card/ makes the model card from them.
- overview.py: models and artifacts as the report and the model card show them.
"""
