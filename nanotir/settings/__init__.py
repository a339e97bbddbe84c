"""How a run gets its settings. `Config` itself, and the recipes, are in nanotir/recipes.py.

fields.py    the tags and bounds that a field of `Config` can carry
sizes.py     what --size swaps into a recipe
implied.py   the values that follow from other settings, or from the user's files
resolve.py   `resolve`, which puts all of those together in one order
flags.py     from a command line to `resolve`
checks.py    refuses settings that cannot work
"""
