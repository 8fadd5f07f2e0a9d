# One GPU. The recipes pick bf16 where the card has it.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_processes: 1
num_machines: 1
