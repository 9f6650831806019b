"""Making, loading and running the user's model. Most of this imports torch, so it runs in a worker.

Making: session.py holds a recipe's models. construction.py and targets.py call the user's constructor, with
saved_arguments.py for values from the checkpoint. kinds/ does it for the models of a library.
Loading: loading.py matches the weights to the model, and load_hints.py says what to change if they don't fit.
norms.py fits folded weights to a model that has norms, and prepare.py runs the steps after loading.
pickled_model.py finds a whole module in a checkpoint, and pickle_differences.py holds a model to it.
cpu_only.py lets code that is written for a GPU run on the CPU.
Running: runner.py runs one graph. Its inputs come from input_maker.py, inputs.py, data.py and audio.py,
binding.py passes them, and outputs.py names the results. seeding.py and saved_state.py make calls repeatable.
Exporting: graph.py gives a runtime the call with flat tensors, which ports.py describes.
placement.py says where a job's models are. streaming/ runs one whose weights stay on disk, and
independence.py finds out whether its calls may share a pass.
analysis/ watches a call for branches, random operators and overflow, and interception.py one module's method.
"""
