"""All around the training loop: set-up, the run folder, checkpoints and the dry run."""
