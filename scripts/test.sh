#!/usr/bin/env bash
# Lint, types and tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
unset PYTHONDONTWRITEBYTECODE  # the tests start a few hundred processes
exec .venv/bin/pytest -n 2 --dist loadfile "$@"
