"""Reading files: the machinery behind data.py. Nothing here imports the rest of the project."""
