#!/usr/bin/env bash
# Runs mypy on the source. It cannot follow the package mapping in pyproject.toml, so it reads
# a tree of symlinks with the installed layout.
set -euo pipefail
cd "$(dirname "$0")/.."
tree=build/tc/kvrelay
mkdir -p "$tree"
touch "$tree/__init__.py"
find "$tree" -type l ! -exec test -e {} \; -delete
for path in scripts/kvrelay/* common decode_node kernels prefill_node proxy; do
  name=$(basename "$path")
  [ "$name" = __pycache__ ] || [ -L "$tree/$name" ] || ln -s "../../../$path" "$tree/$name"
done
MYPYPATH=build/tc exec .venv/bin/mypy -p kvrelay "$@"
