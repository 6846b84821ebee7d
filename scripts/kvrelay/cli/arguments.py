"""Rewrites a command line in vLLM's style, and its --config file, into plain flags of ours."""

import json
import re
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from typer import Exit
from typer.core import TyperCommand

from kvrelay.cli.config_file import read_config_file
from kvrelay.common.errors import ConfigError
from kvrelay.process.lifecycle import print_error
from kvrelay.settings import vllm_flags
from kvrelay.settings.model import JSON_FLAGS
from kvrelay.settings.vllm_flags import flag_spelling

_USAGE_STATUS = 2
_TAKE_SEVERAL = ("served_model_name", "api_key")
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


class Flag(NamedTuple):
    """What one spelling of an option stands for."""

    name: str
    switch: bool = False
    negated: bool = False
    repeats: bool = False
    ours: bool = True


class Given(NamedTuple):
    """One use of a flag, on the command line or in the file."""

    flag: Flag
    keys: list[str]  # those after the flag's name, as in --hf-overrides.rope_theta
    words: list[str] | None  # None: the default
    place: str = ""


class ServerCommand(TyperCommand):
    """A command that takes a model, and the flags of `vllm serve` in all their spellings."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        commands = getattr(ctx.parent and ctx.parent.command, "commands", {})
        others = {name: c for name, c in commands.items() if isinstance(c, ServerCommand)}
        try:
            args = _Rewriter(self, others).rewrite(args)
        except ConfigError as error:
            for line in str(error).splitlines():
                print_error(line)
            raise Exit(_USAGE_STATUS) from None
        return super().parse_args(ctx, args)


class _Rewriter:
    def __init__(self, command: TyperCommand, others: Mapping[str, TyperCommand]) -> None:
        self._command = command
        self._flags = _flags_of(command)
        self._elsewhere = {name: _flags_of(other) for name, other in others.items()}

    def rewrite(self, args: list[str]) -> list[str]:
        """Raises ConfigError with a line for each flag that is refused."""
        line, models = self._split(args)
        if any(given.flag.name == "help" for given in line):
            return ["--help"]
        file = self._read_file(line)
        models += [w for given in line if given.flag.name == "model" for w in given.words or ()]
        if not models and not any(given.flag.name == "model" and given.words for given in file):
            models = _take_trailing_model(line)
        values: dict[str, Any] = {}
        problems = self._apply(file, values) + self._apply(line, values)
        if len(set(models)) > 1:
            problems.append(f"there is room for one model, not for {' and '.join(models)}")
        if problems:
            raise ConfigError("\n".join(dict.fromkeys(problems)))
        from_file = values.pop("model", None)
        values.pop("config", None)
        return [*self._plain(values), "--", *(models[:1] or [from_file] * bool(from_file))]

    def _find(self, spelled: str) -> Flag:
        name = spelled.replace("-", "_")
        name = vllm_flags.RENAMED.get(name, name)
        if name in self._flags:
            return self._flags[name]
        if name.startswith("no_"):
            flag = self._find(name.removeprefix("no_"))
            if flag.switch or not flag.ours:
                return flag._replace(switch=True, negated=not flag.negated)
        known = [*self._flags, *vllm_flags.MET]
        longer = [one for one in known if one.startswith(name)]
        # As in vLLM, the start of a name will do where no other name starts so.
        if len(longer) == 1 and name not in known and not self._is_foreign(name):
            return self._find(longer[0])
        return Flag(name, switch=vllm_flags.is_switch(name), ours=False)

    def _is_foreign(self, name: str) -> bool:
        return vllm_flags.is_known(name) or any(name in flags for flags in self._elsewhere.values())

    def _split(self, args: Iterable[str]) -> tuple[list[Given], list[str]]:
        """The flags with their values, and the words that belong to no flag."""
        line: list[Given] = []
        positional: list[str] = []
        rest = deque(args)
        while rest:
            word = rest.popleft()
            if word == "--":
                return line, [*positional, *rest]
            if not _is_flag(word):
                positional.append(word)
                continue
            head, equals, attached = re.sub(r"^-(O|tp|pp|dp)(\d)", r"-\1=\2", word).partition("=")
            name, *keys = head.split()[0].lstrip("-").split(".")
            if len(head.split()) > 1:
                raise ConfigError(f"--{name} and its value must be two arguments, or have an =")
            if not head.startswith("--"):
                name = vllm_flags.SHORT_FORMS.get(name, name)
            flag, words = self._find(name), [attached] * bool(equals)
            if not equals:
                words = _take_values(flag, rest)
            line.append(Given(flag, keys, words))
        return line, positional

    def _read_file(self, line: list[Given]) -> list[Given]:
        paths = [
            word for given in line if given.flag.name == "config" for word in given.words or ()
        ]
        if len(paths) > 1:
            raise ConfigError("--config is given twice")
        file = []
        for key, value, place in read_config_file(paths[0]) if paths else ():
            name, *keys = key.split(".")
            flag = self._find(vllm_flags.SHORT_FORMS.get(name, name))
            if flag.name in ("config", "help"):
                raise ConfigError(f"{place}: {key} belongs on the command line")
            if value is None and flag.name.endswith("api_key"):  # or the server would be open
                raise ConfigError(f"{place}: {key} is empty. For no key, remove the line")
            if isinstance(value, list) and flag.name not in _TAKE_SEVERAL:
                value = ",".join(value) if flag.name == "gpus" else json.dumps(value)
            file.append(Given(flag, keys, [value] if isinstance(value, str) else value, place))
        return file

    def _apply(self, layer: list[Given], values: dict[str, Any]) -> list[str]:
        """Lays the file's or the line's flags over `values`. Returns what is wrong with them."""
        problems, seen = [], set()
        # vLLM's request log is apart from its access log, so asking for it wins over hiding that.
        for given in sorted(layer, key=lambda g: g.flag.name == "disable_log_requests" and _off(g)):
            name = given.flag.name
            try:
                value = _value(given, values.get(name))
                if given.flag.repeats and name in seen:
                    value = [*(values[name] or ()), *(value or ())]
                if not given.flag.ours and (problem := self._refusal(name, value)):
                    raise ConfigError(problem)
            except ConfigError as error:
                problems.append(f"{given.place}: {error}" if given.place else str(error))
                continue
            if given.flag.ours:
                values[name] = value
                seen.add(name)
        return problems

    def _refusal(self, name: str, value: Any) -> str | None:
        spelled = flag_spelling(name)
        if owners := [command for command, flags in self._elsewhere.items() if name in flags]:
            listed = " and ".join(f"`kvrelay {owner}`" for owner in owners)
            return f"{spelled} is a flag of {listed}, not of `kvrelay {self._command.name}`"
        if vllm_flags.is_known(name):
            return vllm_flags.refusal(name, value, spelled)
        if meant := vllm_flags.meant(name, self._flags):
            return f"there is no flag {spelled}, but there is {flag_spelling(meant)}"
        return f"{spelled} is not supported: kvrelay has no such flag. --help lists those it has"

    def _plain(self, values: dict[str, Any]) -> Iterable[str]:
        if keys := values.get("api_key"):
            values |= {"api_key": keys[0], "more_api_keys": keys[1:]}
        options: dict[Any, Any] = {option.name: option for option in self._command.params}
        for name, value in values.items():
            option = options[name]
            if isinstance(value, bool):
                yield from (option.opts if value else option.secondary_opts)[:1]
            elif value is not None:
                for one in value if isinstance(value, list) else [value]:
                    yield f"{option.opts[0]}={one}"


def _flags_of(command: TyperCommand) -> dict[str, Flag]:
    """By each spelling, in snake case."""
    flags = {"model": Flag("model"), "config": Flag("config"), "help": Flag("help", switch=True)}
    options: list[Any] = [p for p in command.params if p.param_type_name == "option"]
    for option in options:
        for spelled in (*option.opts, *option.secondary_opts):
            flags[spelled.lstrip("-").replace("-", "_")] = Flag(
                option.name, option.is_flag, spelled in option.secondary_opts, option.multiple
            )
    if "disable_log_requests" in flags:
        flags["enable_log_requests"] = flags["disable_log_requests"]._replace(negated=True)
    return flags


def _is_flag(word: str) -> bool:
    return re.match(r"--?[A-Za-z_]", word) is not None


def _take_values(flag: Flag, rest: deque[str]) -> list[str]:
    if flag.switch:
        return [rest.popleft()] if rest and rest[0].lower() in ("true", "false") else []
    words = [rest.popleft()] if rest and flag.ours else []
    one_at_most = flag.name in vllm_flags.MET or (flag.ours and flag.name not in _TAKE_SEVERAL)
    while rest and rest[0] != "--" and not _is_flag(rest[0]) and not (words and one_at_most):
        words.append(rest.popleft())
    return words


def _take_trailing_model(line: list[Given]) -> list[str]:
    """Where nothing else names the model, it is MODEL in `--served-model-name NAME MODEL`."""
    lists = [g for g in line if g.flag.name in _TAKE_SEVERAL and len(g.words or ()) > 1]
    if not lists:
        return []
    words = lists[0].words or []
    if len(lists) > 1 or len(words) > 2:
        raise ConfigError(
            f"with several values after {flag_spelling(lists[0].flag.name)}, give the model first, "
            "or with --model"
        )
    return [words.pop()]


def _off(given: Given) -> bool:
    """Whether a switch is being turned off."""
    return given.flag.negated == _BOOLEANS.get((given.words or ["true"])[0].lower())


def _value(given: Given, before: Any) -> Any:
    flag, keys, words, _ = given
    spelled = flag_spelling(flag.name)
    if words is None:
        return None
    if flag.switch:
        if keys or (words and words[0].lower() not in _BOOLEANS):
            raise ConfigError(f"{spelled} is a switch, and can only be true or false")
        return not _off(given)
    if not words and (flag.ours or flag.name in vllm_flags.MET):
        raise ConfigError(f"{spelled} needs a value")
    if not flag.ours:
        value = _as_json(words[0]) if words else True
        return _nested({}, keys, value) if keys else value
    if keys:
        old = _as_json(before or "{}")
        if flag.name not in JSON_FLAGS or not isinstance(old, dict):
            raise ConfigError(f"{spelled} has no JSON object in which to set {'.'.join(keys)}")
        return json.dumps(_nested(old, keys, _as_json(words[0])))
    if flag.repeats or flag.name in _TAKE_SEVERAL:
        return words
    return vllm_flags.read_value(flag.name, words[0], spelled)


def _as_json(text: str) -> Any:
    """Text that is not JSON is a string, but for Python's True, False and None."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def _nested(old: Any, keys: list[str], value: Any) -> dict[str, Any]:
    """`old` with the value at these keys. A + after the last adds to a list, as in `key+ a,b`."""
    found: dict[str, Any] = old if isinstance(old, dict) else {}
    key, *deeper = keys
    if deeper:
        value = _nested(found.get(key), deeper, value)
    elif key.endswith("+"):
        key = key.removesuffix("+")
        before = found.get(key)
        value = [*(before if isinstance(before, list) else ()), *str(value).split(",")]
    return found | {key: value}
