#!/usr/bin/env bash
# down.sh runs `dynorig down` unless $STACK's state is known to be empty, as it is after a rejected run.
# With no state, `down` would release the GPUs of a cluster of that name, and this workflow did not start them.
set -euo pipefail

count='(.deployment.resources // []) + (.deployment.pending_operations // []) | length'
if [[ $(pulumi stack export --non-interactive --stack="$STACK" | jq "$count") == 0 ]]; then
  echo "Nothing of this stack is deployed."
  exit 0
fi
exec bash "$(dirname "$0")/dynorig.sh" down
