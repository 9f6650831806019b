"""From a job to its verdict. `engine/run/execute.py` takes these steps in this order:

job = resolve(job, context)                  # resolve.py: the final inputs and outputs
artifact = Artifact(job, context)            # artifact.py: the format and materials, for each graph
written = write_artifact(artifact, folder)   # write.py: details and findings
result = check_artifact(artifact, written)   # check.py: measurements, findings and the verdict

components.py has what the last two do for the export of a model with components.
"""
