"""The user's own code, from --tools, --environment and --reward-function.

loading.py       from "FILE.py:NAME" to a function
time_limits.py   runs that code, and interrupts it if it takes too long
environment.py   tools with state, one instance for each episode

nanotir/tools.py turns a function into a tool that the model can call.
"""
