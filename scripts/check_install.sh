#!/usr/bin/env bash
# Installs the package as users do, from a wheel and from this repository's git URL, without extras, and runs the main
# job from each outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

"${PYTHON:-python3}" -m venv env
env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$root"

for source in dist/*.whl "git+file://$root"; do
    echo "Installing $source"
    env/bin/pip install --quiet "$source"
    diff -r "$root/plans" env/lib/python*/site-packages/eigh_autotune/plans/shipped
    env/bin/python -c 'from eigh_autotune.plans.store import Store; assert Store.current().listing(("shipped",))'
    ls env/lib/python*/site-packages/eigh_autotune/py.typed > /dev/null

    export EIGH_AUTOTUNE_CACHE
    EIGH_AUTOTUNE_CACHE=$(mktemp -d "$scratch/cache.XXXX")
    EIGH_AUTOTUNE_BUDGET=2 env/bin/eigh-tune bench --shape 24x20
    # Strict mode raises unless the plan of the first process is there to replay.
    EIGH_AUTOTUNE_MODE=strict env/bin/eigh-tune bench --shape 24x20
    env/bin/pip uninstall --quiet --yes eigh-autotune
done
