"""Kinds of model: what an ecosystem's library knows, so that a recipe needn't say it.

base.py has the interface, and registry.py finds a kind by name. samples.py reads the texts, images and sounds
that kinds preprocess, with the help of tables.py. pictures.py and sounds.py make the built-in ones. Each
of the other modules and packages is one built-in kind.
"""
