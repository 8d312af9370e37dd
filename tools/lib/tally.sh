# Adds up test runs by their closing lines.

readonly CLOSING_LINE='^([0-9]+) passed, ([0-9]+) failed(, ([0-9]+) skipped)?$'
total_passed=0 total_failed=0 total_skipped=0

# tally LOG STATUS
tally() {
  local failed=0
  if [[ $(grep -aE "$CLOSING_LINE" "$1" | tail -n 1) =~ $CLOSING_LINE ]]; then
    failed=${BASH_REMATCH[2]}
    total_passed=$((total_passed + BASH_REMATCH[1])) total_skipped=$((total_skipped + ${BASH_REMATCH[4]:-0}))
  fi
  # A crash or a sanitizer's report ends a run badly with no failed test to show for it.
  if (($2 != 0 && failed == 0)); then
    echo "that run ended with status $2, which counts as a failure"
    failed=1
  fi
  total_failed=$((total_failed + failed))
}

# show_failures LOG prints the start of each failure that busted has reported, or else the log's end.
show_failures() {
  { grep -aE -m 3 -A 40 '^((Failure|Error) -> |failed: |this share stopped in: )' "$1" || tail -n 60 "$1"; } | cut -c 1-300
}

# Prints the closing line of all the runs, and fails if one of them did.
close_tally() {
  local line="$total_passed passed, $total_failed failed"
  if ((total_skipped)); then line+=", $total_skipped skipped"; fi
  echo "$line"
  ((total_failed == 0))
}
