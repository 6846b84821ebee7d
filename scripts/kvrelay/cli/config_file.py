"""Reads the YAML file of --config."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from kvrelay.common.errors import ConfigError


class Entry(NamedTuple):
    key: str
    value: str | list[str] | None  # a mapping is given as JSON
    place: str  # the file and the line, for errors


def read_config_file(path: str) -> list[Entry]:
    """A scalar stays as it is written, where YAML would turn the revision 1.10 into 1.1."""
    try:
        loader = yaml.SafeLoader(Path(path).expanduser().read_bytes())
        return list(_entries(loader, path))
    except OSError as error:
        raise ConfigError(f"--config: cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise ConfigError(f"{path}{line}: this is not valid YAML: {problem}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not text in UTF-8 or UTF-16") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ConfigError(f"{path} has a value that cannot be read: {error}") from None


def _entries(loader: yaml.SafeLoader, path: str) -> Iterator[Entry]:
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must have a line such as `port: 8000` for each flag")
    seen = set()
    for key, node in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise ConfigError(f"{place}: a key must be a flag's name")
        name = key.value.lstrip("-")
        if name.replace("_", "-") in seen:
            raise ConfigError(f"{place}: {name} is given twice")
        seen.add(name.replace("_", "-"))
        if isinstance(node, yaml.ScalarNode):
            yield Entry(name, None if _is_null(node) else node.value, place)
        elif isinstance(node, yaml.SequenceNode) and all(
            isinstance(item, yaml.ScalarNode) for item in node.value
        ):
            yield Entry(name, [item.value for item in node.value] or None, place)
        else:
            yield Entry(name, json.dumps(loader.construct_document(node), default=str), place)


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")
