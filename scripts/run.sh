#!/usr/bin/env bash
# Sets up, then tunes three shapes by first use and compares them with the best library routine, on the GPU if there
# is one. With arguments, runs `eigh-tune` with those instead.
set -euo pipefail
root=$(dirname "$0")/..

"$root/scripts/setup.sh"
[ $# -gt 0 ] || set -- bench --shape 30000x3 --shape 20x32 --shape 40x176
exec "$root/.venv/bin/eigh-tune" "$@"
