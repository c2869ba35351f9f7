#!/usr/bin/env bash
# preview.sh BASE FILE writes each stack's preview to FILE and to the job summary. It fails if any stack does.
set -euo pipefail
# shellcheck source=.github/scripts/common.sh
source "$(dirname "$0")/common.sh"

status=0
errors=$(mktemp)
trap 'rm -f "$errors"' EXIT
mapfile -t names < <(stacks)
for stack in "${names[@]}"; do
  if dynorig preview --base "$1" -- "$stack" 2>"$errors"; then
    echo
  else
    status=1
    heading "$stack" "cannot be previewed"
    quoted "$errors"
  fi
  cat "$errors" >&2
done >"$2"
cat "$2" >>"$GITHUB_STEP_SUMMARY"
exit "$status"
