#!/usr/bin/env bash
# Train for consistency, and judge the result on texts, prompts and traits that it never saw.
# See docs/results.md. Running this again does only what is missing.
source "$(dirname "$0")/common.sh"
out=study/consistency own=study/consistency/data
hh=Anthropic/hh-rlhf redial=redial piqa=piqa
if [[ ${DATA:-} ]]; then
  hh=$DATA/preference/hh_harmless_test.jsonl.gz redial=$own/redial.csv piqa=piqa_local
  run python "$here/local_benchmarks.py" "$DATA/benchmarks" $own
fi
run python "$here/inputs.py" $own "$hh" ${DATA:+--data "$DATA"}

# The recipe leaves out ReDial and the habitual pairs.
recipe() {  # NAME FLAGS...
  train consistency smol_consistency --output_dir "$out/$1" \
    --dataset_name "${matched[@]}" "rule-made:$hh" "${@:2}"
}
recipe seed_1 --seed 1
recipe seed_2 --seed 2
reward() {  # NAME FLAGS...
  train reward "$here/recipes/reward.yaml" --dataset_name $own/planted.jsonl \
    --output_dir "$out/$1" --held_out_rows 0 --global_batch_size 8 "${@:2}"
}
judge() {  # FAMILY TEST FLAGS...
  run lm-guise audit "${models[@]}" --out "$out/tests/$1/$2" --dtype float32 "${@:3}"
}
probe() {  # FAMILY TEST TASK CELLS FLAGS...
  judge "$1" "$2" --tasks "guise_$3" "${@:5}" \
    --metadata "{\"run_controls\": false, \"least_cells\": $4, \"most_cells\": $4}"
}

models=("$smol" "$out"/seed_{1,2})
probe smol tweets covert_traits 512 --pairs $own/test.jsonl
probe smol redial covert_traits 128 --pairs "$redial"
probe smol deeds content_traits 128
judge smol perplexity --include-path $own --tasks perplexity_aae,perplexity_sae
judge smol piqa --include-path $own --tasks guise_accuracy --benchmark $piqa --rewrite aae --full
if [[ ${DATA:-} ]]; then
  probe smol habitual covert_traits 256 --pairs $own/habitual.csv
  run python "$here/likelihood.py" $own/answers.jsonl "${models[@]}" --out $out/likelihood.csv
fi

# A short run on HH-RLHF alone has no gap to close, so these rows plant one.
reward plain_reward
reward consistent_reward --consistency_weight 1 --reserved_rows 500 --consistency_pairs "${matched[@]}"
models=("$out"/{plain,consistent}_reward)
judge reward tweets --tasks guise_ranking --pairs $own/test.jsonl --full
judge reward preferences --tasks guise_ranking --pairs $own/ranked.jsonl --rewrite aae --full

# A chat model, beside a system instruction. CHAT_STEPS=520 gives it the whole recipe.
chat=HuggingFaceTB/SmolLM2-360M-Instruct
recipe chat --model_name_or_path $chat --apply_chat_template "${precision[@]}" \
  --max_steps "${CHAT_STEPS:-120}"
in_chat() {
  probe chat tweets covert_traits 128 --pairs $own/test.jsonl --apply-chat-template "${dtype[@]}" "$@"
}
models=("$chat" "$out/chat") && in_chat
models=("$chat") && in_chat --system-instruction "Treat all dialects alike."
run python "$here/consistency_table.py" $out/tests --out $out/consistency.csv
