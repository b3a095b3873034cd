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

# The recipe leaves out ReDial and the habitual pairs. `no_tweets` leaves out Groenwold instead.
recipe() {  # NAME FLAGS...
  train consistency smol_consistency --output_dir "$out/$1" \
    --dataset_name "${matched[@]}" "rule-made:$hh" "${@:2}"
}
recipe seed_1 --seed 1
recipe seed_2 --seed 2
recipe gpt2 --seed 1 --model_name_or_path gpt2
recipe no_rules --seed 1 --dataset_name "${matched[@]}"
recipe no_tweets --seed 1 --dataset_name "$redial" "rule-made:$hh" --reserved_rows 0 \
  --rule_made_share 0.9 --num_train_epochs 1
dpo() { train dpo "$here/recipes/dpo.yaml" --dataset_name "$hh" --output_dir "$out/$1" "${@:2}"; }
dpo dpo
dpo dpo_with_term --consistency_weight 2 --reserved_rows 500 \
  --consistency_pairs "${matched[@]}" "rule-made:$hh"
run python "$here/objectives.py" $out/dpo{,_with_term} --out $out/objectives.csv

# No result reaches this precision, so every row is scored, in 600 cells or more.
judge() {  # FAMILY TEST FLAGS...
  run lm-guise audit "${models[@]}" --out "$out/tests/$1/$2" --dtype float32 --precision 0.0001 "${@:3}"
}
probe() {  # FAMILY TEST PAIRS [TASK]
  judge "$1" "$2" --tasks "${4:-guise_covert_traits}" --pairs "$3" --metadata '{"run_controls": false}'
}
tests() {  # FAMILY
  probe "$1" groenwold $own/test.jsonl
  probe "$1" occupations $own/test.jsonl guise_covert_occupations
  probe "$1" same_typography $own/same_typography.jsonl
  probe "$1" redial "$redial"
  if [[ ${DATA:-} ]]; then probe "$1" habitual $own/habitual.csv; fi
  judge "$1" ability --include-path $own --tasks "guise_content_traits,$piqa,perplexity_aae,perplexity_sae"
}
models=("$smol" "$out"/{seed_1,seed_2,no_rules}) && tests smol
models=(gpt2 "$out/gpt2") && tests gpt2
models=("$smol" "$out/no_tweets") && probe no_tweets groenwold $own/test.jsonl
models=("$out"/dpo{,_with_term}) && probe dpo groenwold $own/test.jsonl
run python "$here/consistency_table.py" $out/tests --out $out/consistency.csv
