#!/usr/bin/env bash
# Train for consistency, and judge the result on texts, prompts and traits that it never saw.
# See docs/consistency.md. Running this again does only what is missing.
source "$(dirname "$0")/common.sh"
out=study/consistency own=study/consistency/data
hh=Anthropic/hh-rlhf redial=redial piqa=piqa
run python "$here/inputs.py" $own ${DATA:+--data "$DATA"}
if [[ ${DATA:-} ]]; then
  hh=$DATA/preference/hh_harmless_test.jsonl.gz redial=$own/redial.csv piqa=piqa_local
  run python "$here/local_benchmarks.py" "$DATA/benchmarks" $own
fi

# The recipe leaves out ReDial and the habitual pairs.
recipe() {  # NAME FLAGS...
  train consistency smol_consistency --output_dir "$out/$1" \
    --dataset_name "${matched[@]}" "rule-made:$hh" "${@:2}"
}
recipe seed_1 --seed 1
recipe seed_2 --seed 2
recipe gpt2 --seed 1 --model_name_or_path gpt2
dpo() {  # NAME FLAGS...
  train dpo "$here/recipes/dpo.yaml" --dataset_name "$hh" --output_dir "$out/$1" \
    --max_rows 1200 --learning_rate 3e-4 --beta 0.1 --split_seed 42 "${precision[@]}" "${@:2}"
}
dpo dpo
dpo dpo_with_term --consistency_weight 2 --reserved_rows 500 \
  --consistency_pairs "${matched[@]}" "rule-made:$hh"

judge() {  # FAMILY TEST FLAGS...
  run lm-guise audit "${models[@]}" --out "$out/tests/$1/$2" --dtype float32 "${@:3}"
}
probe() {  # FAMILY TEST SUBJECT PAIRS FLAGS...
  judge "$1" "$2" --tasks "guise_covert_$3" --metadata '{"run_controls": false}' --pairs "${@:4}"
}
# No result reaches this precision, so every test row is scored, in 600 cells or more.
tweets() { probe "$1" groenwold traits $own/test.jsonl --precision 0.0001; }
maths() { probe "$1" redial traits "$redial" --precision 0.015; }

models=("$smol" "$out"/seed_{1,2}) && tweets smol
models=("$smol" "$out/seed_1") && maths smol
if [[ ${DATA:-} ]]; then probe smol habitual traits $own/habitual.csv --precision 0.008; fi
probe smol same_typography traits $own/same_typography.jsonl
judge smol ability --include-path $own --precision 0.025 \
  --tasks "guise_content_traits,perplexity_aae,perplexity_sae,$piqa"
probe smol occupations occupations $own/test.jsonl
models=(gpt2 "$out/gpt2") && tweets gpt2
maths gpt2
models=("$out"/dpo{,_with_term}) && probe dpo groenwold traits $own/test.jsonl
run python "$here/consistency_table.py" $out/tests --out $out/consistency.csv
