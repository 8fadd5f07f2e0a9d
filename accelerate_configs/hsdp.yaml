# HSDP on two machines of 8 GPUs: the model is sharded within each machine, and replicated across them.
# On each, pass --machine_rank and --main_process_ip. Share output_dir, or give --remote_dir.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_processes: 16
num_machines: 2
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
parallelism_config:  # The product must be num_processes.
  parallelism_config_dp_replicate_size: 2  # The machines.
  parallelism_config_dp_shard_size: 8  # The GPUs of one machine.
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
  fsdp_offload_params: false
  fsdp_state_dict_type: SHARDED_STATE_DICT
