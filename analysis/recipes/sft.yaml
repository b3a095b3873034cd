# For `study.sh small`.
trainer: sft
model_name_or_path: HuggingFaceTB/SmolLM2-135M
num_train_epochs: 1
lora_target_modules: all-linear
activation_checkpointing: false
logging_steps: 10
dataset_name: Open-Orca/SlimOrca
max_rows: 220
held_out_rows: 64
max_length: 768
global_batch_size: 8
per_device_train_batch_size: 1
learning_rate: 1.0e-3
