"""`weightsmith record`: watching a user's script, and writing the recipe that replaces it.

In the script's process, script.py runs it. watcher.py and exports.py note what it does, as the events of
events.py, with the snapshots of snapshots.py. recipes.py then makes drafts of them: history.py says how each
model came about, matching.py where its weights are from, and values.py, origins.py and script_code.py how to
write its arguments. signatures.py and saved_files.py give the inputs and the weights files.

Back in the command's process, session.py writes the drafts (draft.py), builds them, and has compare.py hold
each artifact to the script's own file.
"""
