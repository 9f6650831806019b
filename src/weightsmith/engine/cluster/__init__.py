"""Running jobs on Dask. Nothing here is imported unless project.cluster.address is set.

In doit's process, executor.py drives a job: packing.py uploads its files, missing_inputs.py adds those that a
run turned out to need, and scheduler.py submits it to a worker that versions.py approves. On the Dask worker,
job.py runs it in a scratch project from sandbox.py. messages.py has what the two sides send each other.
"""
