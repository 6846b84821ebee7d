import json
import shutil
from pathlib import Path

import pytest

from support.models.checkpoints import tiny_checkpoint


@pytest.fixture
def checkpoint(tmp_path):
    """Copies a family or a folder. Keywords replace keys of config.json, and None removes one."""

    def copy(source: str | Path = "qwen3", **changes) -> Path:
        folder = tmp_path / f"model-{len(list(tmp_path.iterdir()))}"
        shutil.copytree(tiny_checkpoint(source) if isinstance(source, str) else source, folder)
        config = json.loads((folder / "config.json").read_text()) | changes
        kept = {key: value for key, value in config.items() if value is not None}
        (folder / "config.json").write_text(json.dumps(kept))
        return folder

    return copy
