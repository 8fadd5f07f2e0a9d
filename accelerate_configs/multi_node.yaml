# Two machines of 8 GPUs. On each, pass --machine_rank and --main_process_ip. Share output_dir, or give --remote_dir.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_processes: 16
num_machines: 2
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
