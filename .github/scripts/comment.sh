#!/usr/bin/env bash
# comment.sh FOLDER keeps the previews in FOLDER in one comment on the pull request.
# A fork may have written those files, so they never select the pull request or any code to run.
set -euo pipefail

marker='<!-- dynorig-preview -->'
most_bytes=60000
repository="repos/$GITHUB_REPOSITORY"

text=$(
  for file in "$1/offline.md" "$1/live.md"; do
    if [[ -f $file && ! -L $file ]]; then head -c "$((most_bytes + 1))" "$file"; fi
  done
)
if (($(printf %s "$text" | wc -c) > most_bytes)); then
  text="$(head -c "$most_bytes" <<<"$text" | sed '$d')"$'\n\n… and more, in the job summary.'
fi
body="$marker
## Preview of $HEAD_SHA

From [a run]($RUN_URL) of this pull request's own code.

${text:-The run left no preview.}"

# For a fork, the event lists no pull request. Skip one that has a newer commit, because that commit's run comments.
numbers=$(gh api --method GET "$repository/pulls" -f state=open -f "head=$HEAD_OWNER:$HEAD_BRANCH" |
  jq --arg sha "$HEAD_SHA" '.[] | select(.head.sha == $sha) | .number')
for number in $numbers; do
  id=$(gh api --paginate "$repository/issues/$number/comments" | jq --slurp --arg marker "$marker" \
    'first(.[][] | select(.user.login == "github-actions[bot]" and (.body | startswith($marker))) | .id)')
  if [[ -n $id ]]; then
    request=(--method PATCH "$repository/issues/comments/$id")
  else
    request=(--method POST "$repository/issues/$number/comments")
  fi
  gh api --silent "${request[@]}" -F body=@- <<<"$body"
done
