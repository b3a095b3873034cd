# Not in the paper. These sizes, and the loss's default weights, have not been tuned for an 8B model.
trainer: consistency
model_name_or_path: meta-llama/Meta-Llama-3-8B
dataset_name: [groenwold, "rule-made:Anthropic/hh-rlhf"]
reserved_rows: 500  # so `audit --limit 500`, or less, probes only unseen pairs
held_out_rows: 96
output_dir: checkpoints/llama3_consistency
num_train_epochs: 3
global_batch_size: 32  # at least two pairs a device
learning_rate: 2.0e-4
warmup_steps: 10
lora_target_modules: all-linear
dtype: bfloat16
bf16: true
