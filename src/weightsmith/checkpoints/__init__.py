"""Readers and writers of checkpoint containers. They stream, and never run a file's code."""
