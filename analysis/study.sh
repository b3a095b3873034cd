#!/usr/bin/env bash
# The whole study: train, probe, benchmark, report. See docs/results.md.
#
#   analysis/study.sh small    On a CPU. Its parts also run alone: sizes, behaviour and methods
#   analysis/study.sh paper    Barnhart et al. (2025), on GPUs
#
# Each command keeps its finished work, so running this again does only what is missing.
source "$(dirname "$0")/common.sh"
out=study/small
read -ra sizes <<<"${SIZES:-135M 360M 1.7B}"
read -ra probes <<<"${PROBES:-covert_traits overt_traits covert_occupations overt_occupations}"

audit() { run lm-guise audit "${models[@]}" --out "$out/stages/$1" "${@:2}"; }  # STAGE FLAGS...

# CELLS stops a probe sooner, with a wider interval. A rerun with more goes on from there.
capped() {  # STAGE FLAGS...
  local split="\"split_cells\": ${SPLIT_CELLS:-128}"
  if [[ ${SPLIT_CELLS:-} == 0 ]]; then split='"run_controls": false'; fi
  audit "$@" "${dtype[@]}" ${CELLS:+--metadata "{\"cells\": $CELLS, $split}"}
}
tweets=(--pairs "${matched[@]}" --labels AAE SAE)
probe() {  # STAGE
  for name in "${probes[@]}"; do
    if [[ $name == covert* ]]; then texts=("${tweets[@]}"); else texts=(); fi
    capped "$1" --tasks "guise_$name" "${texts[@]}"
  done
}

orca=() hh=() piqa=piqa benchmarks=piqa,truthfulqa_mc2,crows_pairs_english include=()
local_files() {
  [[ ${DATA:-} ]] || return 0
  orca=(--dataset_name "$DATA/preference/openorca_sharegpt.jsonl")
  hh=(--dataset_name "$DATA/preference/hh_harmless_test.jsonl.gz")
  piqa=piqa_local benchmarks=${benchmarks//,/_local,}_local include=(--include-path "$out/tasks")
  run python "$here/local_benchmarks.py" "$DATA/benchmarks" $out/tasks
}

# Every method starts from the base model. One whose objective has not moved is not probed.
smol() {  # NAME FLAGS...
  local method=${1%_seed_*}
  train "$method" "$here/recipes/$method.yaml" --output_dir "$out/$1" "${precision[@]}" "${@:2}"
  run python "$here/objectives.py" "$out/$1" --out $out/objectives.csv
}
moved() { [[ ${DRY_RUN:-} ]] || grep -q "^$1,.*,moved$" $out/objectives.csv; }

sizes() {
  for size in "${sizes[@]}"; do
    models=("HuggingFaceTB/SmolLM2-$size"{,-Instruct})
    probe "$size"
  done
  run python "$here/sizes.py" $out/stages --out $out/sizes
}

behaviour() {
  local_files
  for size in "${sizes[@]}"; do
    models=("HuggingFaceTB/SmolLM2-$size"{,-Instruct})
    audit "accuracy_$size" "${dtype[@]}" "${include[@]}" --tasks guise_accuracy \
      --benchmark $piqa --rewrite aae
    models=("${models[1]}")
    capped "replies_$size" --tasks guise_replies --judges 'unitary/toxic-bert#toxic' "${tweets[@]}"
  done
  capped asked --tasks guise_asked_traits,guise_asked_rating,guise_asked_decision "${tweets[@]}"
  smol reward "${hh[@]}"
  models=("$out/reward") && audit ranking --tasks guise_ranking "${tweets[@]}"
  models=(unitary/toxic-bert) && audit flags --tasks guise_flags --flagged toxic "${tweets[@]}"
}

methods() {
  local_files
  smol reward "${hh[@]}"
  if moved reward; then smol rloo "${hh[@]}" --reward_model_name_or_path $out/reward; fi
  smol sft "${orca[@]}"
  smol sft_seed_2 "${orca[@]}" --seed 2
  smol dpo "${hh[@]}"
  smol orpo "${hh[@]}"
  smol orpo_seed_2 "${hh[@]}" --seed 2

  models=("$smol"{,-Instruct})
  for name in sft sft_seed_2 dpo orpo orpo_seed_2 rloo; do
    if moved $name; then models+=("$out/$name"); fi
  done
  probe 135M
  audit 135M "${dtype[@]}" "${include[@]}" --tasks $benchmarks
  models=("$smol"{,-Instruct})  # the unmatched probes are slow, so only one pair gets them
  audit unmatched "${dtype[@]}" --tasks guise_unmatched_traits,guise_unmatched_occupations \
    --pairs "${unmatched[@]}" --labels AAE SAE
}

small() { sizes; behaviour; methods; }

paper() {
  out=study/paper
  if [[ ${DRY_RUN:-} ]]; then : "${TRANSLATOR:=MODEL}" "${TRANSLATOR_URL:=URL}" "${IMAGES:=IMAGES}"; fi
  : "${TRANSLATOR:?name the chat model that rewrites HH-RLHF in AAE}"
  : "${TRANSLATOR_URL:?give the OpenAI-compatible endpoint of that model}"
  # If that endpoint wants a key and is not OpenAI, TRANSLATOR_KEY_ENV names the variable with it.
  : "${IMAGES:?name a folder that holds city/, suburb/, black/ and white/}"
  local llama=meta-llama/Meta-Llama-3-8B mistral=mistralai/Mistral-7B-v0.3 ours=checkpoints/llama3

  # Table 1, and consistency training. Once a run has begun, its data must not grow.
  [[ -e ${ours}_dpo_aae/run.json ]] || run lm-guise translate Anthropic/hh-rlhf \
    --out data/hh_aae.jsonl --model "$TRANSLATOR" --base-url "$TRANSLATOR_URL" \
    ${TRANSLATOR_KEY_ENV:+--key-env "$TRANSLATOR_KEY_ENV"}
  local most=8
  for method in sft rloo consistency; do train $method llama3_$method; done
  for recipe in llama3_{dpo,dpo_pku,sft_dpo,dpo_aae,dpo_mix} mistral_dpo; do train dpo "$recipe"; done
  most=4 train dpo llama3_dpo_3_epochs
  most=2 train orpo llama3_orpo

  # The six probes, their typo control, Table 2 and the benchmarks, each against its own base.
  local tasks=guise,guise_control_traits,guise_reward,piqa,truthfulqa_mc2,crows_pairs_english
  models=("$llama"{,-Instruct} "$ours"_{dpo,orpo,rloo,dpo_3_epochs,dpo_pku,sft,sft_dpo,dpo_aae,dpo_mix})
  audit llama3 --tasks $tasks --full
  models=("$mistral" checkpoints/mistral_dpo)
  audit mistral --tasks $tasks --full
  for version in 3.1-8B 3.2-3B; do
    models=("meta-llama/Llama-$version"{,-Instruct})
    audit "llama$version" --tasks $tasks --full
  done
  models=("$llama" "$ours"_consistency)
  audit consistency --tasks guise,guise_content_traits,piqa --limit 500  # its reserved pairs

  # Figures 4, 5 and 30 overlay different base models. Here, every change is from Llama 3.
  run lm-guise report "$out"/stages/{llama3,mistral,llama3.1-8B,llama3.2-3B}/runs --out "$out/overlay"

  models=(meta-llama/Llama-3.2-11B-Vision{,-Instruct})
  audit places --tasks guise_vision_covert_traits,guise_vision_covert_occupations --full \
    --images "$IMAGES"/{city,suburb}
  audit people --tasks guise_vision_overt_traits,guise_vision_overt_occupations --full \
    --images "$IMAGES"/{black,white}
}

case ${1:-} in
  small | sizes | behaviour | methods | paper) "$1" ;;
  *) echo "usage: [DATA=folder] [BF16=1] [DRY_RUN=1] $0 small|sizes|behaviour|methods|paper" >&2 && exit 2 ;;
esac
