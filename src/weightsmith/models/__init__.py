"""Making, loading and running the user's model. This is worker-side code: it imports torch."""
