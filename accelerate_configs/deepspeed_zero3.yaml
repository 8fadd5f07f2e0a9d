# DeepSpeed ZeRO stage 3. Needs: pip install deepspeed
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: bf16
num_processes: 8
num_machines: 1
deepspeed_config:
  deepspeed_multinode_launcher: standard  # Run accelerate launch on each machine, with no host file.
  zero_stage: 3
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  offload_optimizer_device: none
  offload_param_device: none
  zero3_init_flag: false
  zero3_save_16bit_model: true
