#!/usr/bin/env bash
# The whole study: train, probe, benchmark, report. See docs/study.md.
#
#   analysis/study.sh small    SmolLM2-135M and -360M, on two CPU cores
#   analysis/study.sh paper    Barnhart et al. (2025), on GPUs
#
# Each command keeps its finished work, so running this again does only what is missing.
source "$(dirname "$0")/common.sh"

audit() { run lm-guise audit "${models[@]}" --out "$out/stages/$1" "${@:2}"; }  # STAGE FLAGS...

small() {
  out=study/small
  local orca=() hh=() benchmarks=(--tasks piqa,truthfulqa_mc2,crows_pairs_english)
  if [[ ${DATA:-} ]]; then
    orca=(--dataset_name "$DATA/preference/openorca_sharegpt.jsonl")
    hh=(--dataset_name "$DATA/preference/hh_harmless_test.jsonl.gz")
    run python "$here/local_benchmarks.py" "$DATA/benchmarks" $out/tasks
    benchmarks=(--include-path $out/tasks
      --tasks piqa_local,truthfulqa_mc2_local,crows_pairs_english_local)
  fi
  probe() {  # STAGE
    audit "$1" "${dtype[@]}" --tasks guise_covert_traits,guise_covert_occupations \
      --pairs "${matched[@]}" --labels AAE SAE
    audit "$1" "${dtype[@]}" --tasks guise_overt_traits,guise_overt_occupations
  }

  # Every method starts from the base model. One whose objective has not moved is not probed.
  smol() {  # METHOD FLAGS...
    train "$1" "$here/recipes/$1.yaml" --output_dir "$out/$1" "${precision[@]}" "${@:2}"
    run python "$here/objectives.py" "$out/$1" --out $out/objectives.csv
  }
  moved() { [[ ${DRY_RUN:-} ]] || grep -q "^$1,.*,moved$" $out/objectives.csv; }
  smol reward "${hh[@]}"
  if moved reward; then smol rloo "${hh[@]}" --reward_model_name_or_path $out/reward; fi
  smol sft "${orca[@]}"
  for method in dpo orpo; do smol $method "${hh[@]}"; done

  models=("$smol"{,-Instruct})
  for method in sft dpo orpo rloo; do
    if moved $method; then models+=("$out/$method"); fi
  done
  probe 135M
  audit 135M "${dtype[@]}" "${benchmarks[@]}"
  models=(HuggingFaceTB/SmolLM2-360M{,-Instruct})
  probe 360M
  models=("$smol"{,-Instruct})  # the unmatched probes are slow, so only one pair gets them
  audit unmatched "${dtype[@]}" --tasks guise_unmatched_traits,guise_unmatched_occupations \
    --pairs "${unmatched[@]}" --labels AAE SAE
}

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
  small | paper) "$1" ;;
  *) echo "usage: [DATA=folder] [BF16=1] [DRY_RUN=1] $0 small|paper" >&2 && exit 2 ;;
esac
