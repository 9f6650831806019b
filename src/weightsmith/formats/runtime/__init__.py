"""What all runtimes share. A runtime itself only exports a graph and loads the file."""
