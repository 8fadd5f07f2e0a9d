# Several GPUs of one machine, in fp16 with a gradient scaler (V100, T4). --num_processes overrides the count.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: fp16
num_processes: 8
num_machines: 1
