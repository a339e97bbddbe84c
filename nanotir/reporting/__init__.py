"""The report: page.py draws runs as HTML, and diagnose.py reads what has gone wrong in one."""
