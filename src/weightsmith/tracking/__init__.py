"""Finding what the user's code depends on by watching it run."""
