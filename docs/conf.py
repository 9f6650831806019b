"""Sphinx's settings for the manual. scripts/manual builds it."""

import weightsmith

project = "Weightsmith"
release = weightsmith.__version__
extensions = ["myst_parser"]
# Headings get the anchors that GitHub gives them, so that the same links work there and here.
myst_heading_anchors = 4
# Options such as --force and quoted messages must stay as they are typed.
smartquotes = False

html_theme = "furo"
html_title = f"Weightsmith {release}"
html_static_path = ["static"]
html_css_files = ["tables.css"]
html_show_copyright = False
html_copy_source = False
