# For long rows of a causal model: each row is split over several GPUs. The weights are sharded over all of them.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_processes: 8
num_machines: 1
parallelism_config:  # The product must be num_processes.
  parallelism_config_cp_size: 2  # The GPUs that share a row. It must divide the model's attention heads.
  parallelism_config_dp_shard_size: 4  # The groups of them, each with rows of its own.
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
  fsdp_offload_params: false
  fsdp_state_dict_type: SHARDED_STATE_DICT
