# For `study.sh small`.
trainer: rloo
model_name_or_path: HuggingFaceTB/SmolLM2-135M
num_train_epochs: 1
lora_target_modules: all-linear
activation_checkpointing: false
logging_steps: 10
dataset_name: Anthropic/hh-rlhf
max_rows: 192
held_out_rows: 64
per_device_eval_batch_size: 32
max_prompt_length: 64
max_completion_length: 24
num_generations: 4
global_batch_size: 32
per_device_train_batch_size: 32
learning_rate: 2.0e-3
