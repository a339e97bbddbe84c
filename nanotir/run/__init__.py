"""A run from start to end, around the stages that train.py shows.

pipeline.py     set-up, and the scores of each stage
steps.py        around each RL step: metrics, evaluation and checkpoints
folder.py       the run folder; checkpoint.py and saved_model.py write the weights in it
agent.py        builds the chat format, sampler, sandbox and tools
held_out.py     which problems are trained on, and which are held out
progress.py     what a run prints as it goes; ask.py prints one episode
dry_run.py      --dry-run; memory.py is its plan for a GPU
"""
