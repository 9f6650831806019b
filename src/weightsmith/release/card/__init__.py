"""A release's README.md, which is a model card for the Hugging Face Hub.

metadata.py works out the front matter, and sections.py writes the text. snippets.py has the code that loads
each format, and libraries.py that for each kind's folder. own_card.py joins them to the user's own card.
"""
