#!/usr/bin/env bash
# Makes .venv, or brings it up to date: setup.sh [dev]. With nothing changed it does nothing.
# It stops before the install if a visible GPU's driver is too old for torch.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
extra=${1:-}
venv=$root/.venv
stamp=$venv/.kvrelay-installed${extra:+-$extra}
wanted="$root $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"
[ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ] || exit 0

if [ ! -x "$venv/bin/python" ]; then
  for python in ${PYTHON:+"$PYTHON"} ${PYTHON:-python3 python3.13 python3.12 python3.11} ""; do
    [ -n "$python" ] || { echo "kvrelay needs Python 3.11 or later; name one in \$PYTHON" >&2; exit 1; }
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
  done
  "$python" -m venv "$venv"
fi
"$venv/bin/python" -m pip --version >/dev/null 2>&1 || "$venv/bin/python" -m ensurepip >&2
torch=$(sed -n 's/^torch==//p' "$root/constraints.txt")
PYTHONPATH=$root/scripts "$venv/bin/python" -P -m kvrelay.settings.driver "$torch"
echo "Installing kvrelay and its libraries into $venv. The first time takes a few minutes." >&2
(cd "$root" && "$venv/bin/python" -m pip install --quiet -c constraints.txt -e ".${extra:+[$extra]}")
# The tests read real chat templates from trl's files, and need none of its dependencies.
[ "$extra" != dev ] || "$venv/bin/python" -m pip install --quiet --no-deps -c "$root/constraints.txt" trl
echo "$wanted" | tee "$stamp" >"$venv/.kvrelay-installed"
