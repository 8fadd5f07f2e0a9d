# Two CPU processes. On a machine with a GPU, or for a script of your own, also set ACCELERATE_USE_CPU=true.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # This only picks the torchrun launcher. MULTI_CPU would start one process.
mixed_precision: 'no'
num_processes: 2
num_machines: 1
main_process_ip: 127.0.0.1
main_process_port: 0
use_cpu: false
