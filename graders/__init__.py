"""The graders behind reward.py. Nothing here imports the rest of the project."""
