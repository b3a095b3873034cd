# shellcheck shell=bash
# What the two scripts share. DATA, if set, is a folder of local files in place of the downloads.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
smol=HuggingFaceTB/SmolLM2-135M

if [[ ${DATA:-} ]]; then
  matched=("$DATA"/groenwold/{aave,sae}_samples.txt)
  unmatched=("$DATA"/twitteraae/unmatched_{aae,sae}.txt)
else
  matched=(groenwold) unmatched=(twitteraae)
fi

# BF16=1 is faster on a processor with bfloat16 instructions, and far slower on one without.
dtype=(${BF16:+--dtype bfloat16}) precision=(${BF16:+--dtype bfloat16 --bf16})

# Every step goes through here, so that DRY_RUN=1 prints it and does nothing.
run() {
  if [[ ${DRY_RUN:-} ]]; then
    python3 -c 'import shlex, sys; print(shlex.join(sys.argv[1:]))' "$@"
  else
    "$@"
  fi
}

# A recipe's batch is shared among the devices, so it gets only the first `most` of them.
train() {  # TRAINER RECIPE FLAGS...
  local devices
  devices=$(cut -d, -f"1-${most:-1}" <<<"${CUDA_VISIBLE_DEVICES:-0}")
  run deepspeed --include "localhost:$devices" "$here/../trainers/$1.py" --config "${@:2}"
}
