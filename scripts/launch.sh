#!/usr/bin/env bash
# Serves a model: launch.sh [MODEL] [flags]. See launch.sh --help.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/kvrelay" serve "$@"
