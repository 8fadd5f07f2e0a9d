# Several GPUs of one machine, in bf16 (Ampere or newer). --num_processes overrides the count.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_processes: 8
num_machines: 1
