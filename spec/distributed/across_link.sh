#!/usr/bin/env bash
# Runs a script as two ranks on each of two network namespaces, and reports what has crossed the link between them.
#   across_link.sh FOLDER SCRIPT ARGUMENT...
set -euo pipefail
# shellcheck source=spec/distributed/two_machines.sh
source "$(dirname "$0")/two_machines.sh"

launch 2 "${@:2}"
awk '$1 == "near:" { print "bytes over the link:", $2 + $10 }' /proc/net/dev
