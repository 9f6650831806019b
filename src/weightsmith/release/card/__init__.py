"""A release's README.md, which is a model card for the Hugging Face Hub.

metadata.py works out the front matter, sections.py writes the text, and own_card.py joins them to the user's
own card. The code that loads each artifact comes from formats/snippets.py and models/kinds/snippets.py.
"""
