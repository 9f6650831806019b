"""Readers and writers of checkpoint containers. They stream, and never run a file's code.

- `open` gives a `Checkpoint` for any path. It chooses among `readers` with `sniff`, `folders` and `archives`.
- `parts` joins the files of several ranks, and recognizes other parts of a model. `part_names` reads their
  names, and `assembled` has the tensors that are made of several ranks' blocks.
- `components` joins the models in a pipeline's folder.
- `tree` has what a checkpoint's entries are made of, and `pickles` builds them. Their tensors are `views`
  of `blobs`. `limits` bounds what a file may ask for.
- `find` gives the weights among the entries, through `search`. `entries` and `plain` give the other entries.
- `writers`, `sparse` and `bins` write weights. `adapters` finds the files of a PEFT adapter.
"""
