"""`kind: diffusers`: a pipeline, whose components are made, run and saved by their own libraries."""
