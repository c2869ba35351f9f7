# shellcheck shell=bash

# Prints one stack per line: those in $STACKS (separated by spaces or commas), or else all in stacks/.
stacks() {
  if [[ -n ${STACKS:-} ]]; then
    tr -s ', \t\r' '\n' <<<"$STACKS" | grep .
  else
    find stacks -maxdepth 1 -name 'Pulumi.?*.yaml' | sed 's|^stacks/Pulumi\.||; s|\.yaml$||' | sort
  fi
}

# heading STACK TEXT
heading() {
  printf "### \`%s\`: %s\n\n" "${1//[^A-Za-z0-9._-]/_}" "$2"
}

# Prints the end of a file as an indented code block, which its content cannot break out of.
quoted() {
  tail -c 8000 "$1" | tr -d '\r' | awk '{ print "    " $0 }'
  echo
}
