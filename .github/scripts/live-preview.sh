#!/usr/bin/env bash
# live-preview.sh FILE writes `pulumi preview --diff` of each stack that is up to FILE and to the job summary.
set -euo pipefail
# shellcheck source=.github/scripts/common.sh
source "$(dirname "$0")/common.sh"

status=0
plan=$(mktemp)
trap 'rm -f "$plan"' EXIT
live=$(pulumi stack ls --json --non-interactive | jq -r '.[] | select(.resourceCount > 0) | .name | split("/")[-1]')
mapfile -t names < <(stacks | grep -Fx -e "$live")
if ((${#names[@]} == 0)); then echo "No stack is up, so there is no live state to compare with."; fi >"$1"
for stack in "${names[@]}"; do
  pulumi preview --diff --non-interactive --color=never --stack="$stack" >"$plan" 2>&1 || status=1
  cat "$plan" >&2
  heading "$stack" "against the live stack"
  quoted "$plan"
done >>"$1"
cat "$1" >>"$GITHUB_STEP_SUMMARY"
exit "$status"
