"""The machinery behind sandbox.py. It needs only the standard library.

client.py   in the trainer: starts the servers, and hands each call to a worker
server.py   in a server and its workers: takes calls, and cleans up after each
script.py   in a child: makes a forked process behave like a newly started Python
linux.py    confines a process with namespaces, or else with Landlock and seccomp.py
macos.py    confines a server with sandbox-exec
probe.py    finds out what holds on this machine, and refuses to run unconfined
"""
