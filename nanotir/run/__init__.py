"""All that goes on around the training loops.

setup.py          `Run`: a whole run of train.py, from checking its input to showing its results
sft_setup.py      `SftRun`: the same for sft.py
base.py           what those two share
progress.py       `Progress`: RL's metrics, evaluations and checkpoints
sft_progress.py   `SftProgress`: SFT's losses and checkpoints
checkpoint.py     saves and restores the weights and the optimizer
folder.py         `RunFolder`: the files of a run, and the checks before a resume
held_out.py       which problems are trained on, and which are scored
saved_model.py    what a saved model records beside its weights; model_card.md.jinja is its card
starts.py         which code each start ran
trackers.py       TensorBoard and Weights & Biases
plan.py           the learning rates, and the stages that a run prints before it starts
disk.py           how much disk a run needs, and the refusal of one that is too small
dry_run.py        what --dry-run shows, with the plan from memory.py and the hours from cost.py
"""
