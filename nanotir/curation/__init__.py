"""The commands of curate.py. teacher.py and server.py are for `collect --base-url`."""
