#!/usr/bin/env bash
# dynorig.sh COMMAND [OPTION...] runs it on $STACK, with a --set for each part of $SETS between semicolons.
set -euo pipefail

IFS=';' read -ra parts <<<"${SETS:-}"
for part in "${parts[@]}"; do
  read -r trimmed <<<"$part"
  if [[ -n $trimmed ]]; then set -- "$@" "--set=$trimmed"; fi
done
exec dynorig "$@" -- "$STACK"
