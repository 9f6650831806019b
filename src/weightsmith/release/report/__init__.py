"""The report: one self-contained HTML file on a project's or a release's artifacts.

page.py renders the template page.html, with charts from scatter.py and layers.py. project_report.py writes
the page for `doit report`.
"""
