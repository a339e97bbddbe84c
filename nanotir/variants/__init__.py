"""What the paper's recipe does not run. train.py has one branch for each of these.

ppo.py        the advantages of Reinforce++ and PPO, and the critic's update
pool.py       the group filter, and groups that carry over to a later step
failures.py   episodes on which the user's own reward or environment has failed
losses.py     the sequence-level loss, and the reference model's log-probs for the KL term
"""
