"""Running jobs on Dask. Nothing here is imported unless project.cluster.address is set."""
