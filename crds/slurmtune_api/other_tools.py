"""What Axolotl, LLaMA-Factory, TRL and OpenAI call our settings. docs/migrating.md is the longer version."""

# A name with a dot holds only inside that field. A `-` starts advice for a setting that has no counterpart.
SETTINGS: dict[str, str] = {
    "base_model model_name_or_path model.name": "model.source",
    "model_revision revision_of_model": "model.revision",
    "adapter_name_or_path lora_model_dir": "model.adapter",
    "tokenizer_config": "model.tokenizer",
    "chat_template_jinja chat_template_path spec.template": "model.chatTemplate (by default the model's own)",
    "enable_thinking": "model.chatTemplateKwargs",
    "train_from_scratch": "model.fromScratch",
    "tokens add_tokens add_special_tokens": "model.addTokens",
    "stage rl": "task",
    "spec.adapter finetuning_type use_peft": "method (lora, qlora or full)",
    "load_in_4bit quantization_bit": "method: qlora",
    "dataset dataset_name training_file pretraining_dataset data_files": "datasets[].source",
    "datasets.path validation.path model.path": "source",
    "datasets.type validation.type": "format (by default detected)",
    "dataset_config": "datasets[].config",
    "dataset_text_field field_messages field_instruction field_input field_output": "datasets[].columns",
    "max_samples": "datasets[].split, such as train[:1000]",
    "interleave_probs": "datasets[].share",
    "default_system default_system_message system_prompt": "datasets[].template.system",
    "sequence_len cutoff_len max_seq_length": "data.maxLength",
    "val_set_size val_size": "data.holdoutRows (a number of rows, or a share such as 5%)",
    "test_datasets eval_dataset validation_file": "data.validation",
    "lora_r lora_rank lora.r": "lora.rank",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "lora_target_modules lora_target target_modules lora_target_linear": "lora.targets (by default all linear layers)",
    "use_rslora use_dora peft_use_rslora peft_use_dora modules_to_save lora_modules_to_save additional_target": (
        "lora.overrides, with PEFT's name for it"
    ),
    "rl_beta dpo_beta pref_beta": "dpo.beta",
    "reward_funcs": "rft.rewards",
    "num_generations": "rft.samples",
    "max_completion_length": "rft.maxNewTokens",
    "num_epochs num_train_epochs n_epochs": "training.epochs",
    "micro_batch_size per_device_train_batch_size gradient_accumulation_steps": (
        "training.batchSize, the rows of a step over all GPUs. Micro-batches and accumulation are automatic"
    ),
    "lr": "training.learningRate",
    "learning_rate_multiplier": "training.learningRate, which is the rate itself, such as 2e-4",
    "lr_scheduler lr_scheduler_type": "training.schedule",
    "warmup_ratio": "training.warmup",
    "optim": "training.optimizer",
    "adam_beta1": "training.adam.beta1",
    "adam_beta2": "training.adam.beta2",
    "adam_epsilon": "training.adam.epsilon",
    "hyperparameters": "training",
    "eval_steps eval_strategy evaluation_strategy evals_per_epoch": "training.validateEvery",
    "load_best_model_at_end metric_for_best_model": "training.select: best",
    "early_stopping_patience early_stopping_steps": "training.patience",
    "save_steps save_strategy saves_per_epoch": "checkpoint.every to resume, or checkpoint.snapshots to keep results",
    "save_total_limit": "checkpoint.keep",
    "deepspeed fsdp fsdp_config": "resources.strategy",
    "report_to wandb_project use_wandb use_mlflow use_tensorboard integrations": "tracking",
    "push_to_hub hub_model_id export_hub_model_id": "output.hub.repo",
    "merge_lora export_dir": "output.merge",
    "suffix run_name": "metadata.name",
    "output_dir": "-results go to the profile's storage, or under --root",
    "resume_from_checkpoint auto_resume_from_checkpoints": "-a run resumes by itself",
    "train_on_inputs train_on_prompt completion_only_loss assistant_only_loss": "-the task sft trains only on answers",
    "bf16 fp16 tf32 gradient_checkpointing flash_attention flash_attn attn_implementation sample_packing packing "
    "torch_compile use_liger_kernel eval_batch_size per_device_eval_batch_size": "-the plan chooses this",
    "logging_steps": "-every step is logged",
}

# Our counts that are a share there, if under 1.
SHARES = {"warmupSteps": "warmup: 0.1", "holdoutRows": "holdoutRows: 5%"}

# For each of our fields, their values.
VALUES: dict[str, dict[str, str]] = {
    "task": {"pt": "pretrain"},
    "method": {"supervised": "task: sft", "sft": "task: sft", "dpo": "task: dpo"},
    "schedule": {"constant_with_warmup": "constant"},
    "optimizer": dict.fromkeys(("adamw_torch", "adamw_torch_fused"), "adamw")
    | dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), "adamw8bit"),
    "format": {"chat_template": "messages"},
}
