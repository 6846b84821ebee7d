#!/usr/bin/env bash
# Checks and measures all that needs a GPU: gpu_check.sh [STAGE...] [flags]. See gpu_check.sh --help.
# With $PYTHON it runs this checkout on that interpreter's libraries, and installs nothing.
# $GPU_CHECK_MODEL and $GPU_CHECK_DRAFTER give the `drafting` stage two checkpoints' folders.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

if [ -z "${PYTHON:-}" ]; then
  case " $* " in # hiding the GPUs keeps an old driver from stopping an install that needs none
    *\ --cpu\ * | *\ --help\ *) CUDA_VISIBLE_DEVICES='' "$root/scripts/setup.sh" dev ;;
    *) "$root/scripts/setup.sh" dev ;;
  esac
  exec "$root/.venv/bin/python" -P -m gpu_check.main "$@"
fi

# The code reads its version from the package's metadata, which only an install would write.
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$root/pyproject.toml")
metadata=$root/build/uninstalled/kvrelay-$version.dist-info
mkdir -p "$metadata"
printf 'Metadata-Version: 2.1\nName: kvrelay\nVersion: %s\n' "$version" >"$metadata/METADATA"
export PYTHONPATH=$root/scripts:${metadata%/*}:$root/build/libraries${PYTHONPATH:+:$PYTHONPATH}

"$PYTHON" -P - "$root/pyproject.toml" <<'PYTHON'
import importlib.metadata, re, sys, tomllib

with open(sys.argv[1], "rb") as file:
    wanted = [*tomllib.load(file)["project"]["dependencies"], "pytest", "pytest-timeout"]
names = [re.match(r"[\w-]+", requirement)[0] for requirement in wanted]
missing = [name for name in names if not any(importlib.metadata.distributions(name=name))]
if missing:
    sys.exit(
        f"kvrelay: error: {sys.executable} lacks {' '.join(missing)}. Install them there, or with "
        "`pip install --target build/libraries` in the checkout; see docs/gpu.md"
    )
PYTHON
exec "$PYTHON" -P -m gpu_check.main "$@"
