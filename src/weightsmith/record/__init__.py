"""`weightsmith record`: watching a user's script, and writing the recipe that replaces it.

session.py is the command. It starts script.py, which runs the script in a process of its own.

- Watching: watcher.py and exports.py fill the recording of events.py, with the snapshots of snapshots.py.
  old_torch.py restores calls that torch has dropped.
- The model: history.py says how each came about, from timeline.py, loading.py and steps.py. matching.py finds
  the checkpoint that weights are from. values.py writes arguments, with origins.py, expressions.py and
  script_code.py.
- The artifacts: recipes.py gathers them from graphs.py and saved_files.py. signatures.py describes a call,
  with arguments.py, axes.py and samples.py.

The result is the drafts of draft.py. Back in the command's process, onnx_files.py and review.py complete
them, and session.py writes and builds them. compare.py and interfaces.py hold each artifact to the script's.
"""
