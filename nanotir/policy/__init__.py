"""The model under training.

model.py       `Policy`: the model with its optimizer
fsdp.py        how it is sharded over the ranks
scorer.py      its forward pass, from a packed batch to log-probs
attention.py   the attention kernels of that pass
lora.py        `LoraPolicy`, which trains only an adapter
"""

from nanotir.policy.lora import LoraPolicy
from nanotir.policy.model import Policy

__all__ = ["LoraPolicy", "Policy"]
