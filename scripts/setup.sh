#!/usr/bin/env bash
# Installs this checkout into .venv, with the extras named in the first argument (for instance "test,lint").
# Does nothing if that has been done since pyproject.toml last changed. PYTHON chooses the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

extras=${1:-report}
stamp=".venv/installed-$extras"
cmp -s pyproject.toml "$stamp" && exit

echo "Installing eigh_autotune[$extras] into $PWD/.venv" >&2
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/python -m pip install --editable ".[$extras]" >&2
cp pyproject.toml "$stamp"
