"""Running one job, in this process or in a worker.

execute.py is the job itself. workers.py is the pool of worker processes, and worker.py is what runs in each,
with loader.py for the model. process.py starts a worker and talks to it in the terms of messages.py, also for
`bench` and `tune`. temporary.py keeps its temporary folder, and crashes.py says where it has crashed.
"""
