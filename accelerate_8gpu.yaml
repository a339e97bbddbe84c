# For the paper's recipe on 8 GPUs. The README has the command.
# accelerate only starts the processes. nanotir/policy/fsdp.py shards, and --dtype sets the precision.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
machine_rank: 0
rdzv_backend: static
same_network: true
mixed_precision: "no"
use_cpu: false
