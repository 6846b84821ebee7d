#!/usr/bin/env bash
# Serves a model: launch.sh [MODEL] [flags]. See launch.sh --help.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
# Where the command may need no GPU here, hiding them keeps an old driver from stopping the install.
case " $* " in
  *\ --device[\ =]cpu\ * | *\ --launcher[\ =]ray\ * | *\ --help[\ =]* | *\ -h\ *) CUDA_VISIBLE_DEVICES='' "$root/scripts/setup.sh" ;;
  *) "$root/scripts/setup.sh" ;;
esac
exec "$root/.venv/bin/kvrelay" serve "$@"
