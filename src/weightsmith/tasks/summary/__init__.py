"""`project.summary`: the results of one `doit run`, for a program or for a pull request's page.

writer.py         when the summary is written, also for a run that ends early
content.py        what it says, which is also its JSON
markdown.py       the same as Markdown
destination.py    which paths it may go to, and how it is written there
"""
