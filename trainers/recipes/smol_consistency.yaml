# About 50 minutes on one core with AVX2. docs/results.md has what it does to the model.
trainer: consistency
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset_name: [groenwold, "rule-made:Anthropic/hh-rlhf"]
reserved_rows: 500  # so that an audit has unseen pairs
rule_made_share: 0.75
shared_weight: 400
anchor_weight: 5
learning_rate: 1.5e-3
warmup_steps: 4
output_dir: checkpoints/smol_consistency
max_steps: 520  # about two thirds of an epoch
global_batch_size: 8
per_device_train_batch_size: 8
lora_target_modules: all-linear
activation_checkpointing: false
logging_steps: 20
