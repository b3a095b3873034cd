# For `study.sh small`.
trainer: dpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M
num_train_epochs: 1
lora_target_modules: all-linear
activation_checkpointing: false
logging_steps: 10
dataset_name: Anthropic/hh-rlhf
max_rows: 1300
held_out_rows: 600
split_seed: 1  # the other settings were chosen on the default split
max_length: 160
global_batch_size: 16
per_device_train_batch_size: 8
warmup_steps: 4
learning_rate: 2.0e-4
beta: 0.05
