"""`kind: transformers`. It declares tasks, and asks the library about each architecture."""
