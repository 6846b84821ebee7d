"""Turns a request's `reasoning_effort` into the variables that a chat template has for it."""

from collections.abc import Mapping

from kvrelay.proxy.text.formats.reasoning import ReasoningFormat
from kvrelay.proxy.text.history import Json, Render
from kvrelay.proxy.text.invalid import InvalidRequest

LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")

_HELLO = [{"role": "user", "content": "Hello"}]


def switch(on: bool) -> Json:
    """Templates have two names for it."""
    return {"enable_thinking": on, "thinking": on}


def is_on(variables: Json) -> bool:
    return any(map(variables.get, switch(True)))


class Effort:
    def __init__(
        self, render: Render, kind: ReasoningFormat | None, source: str, added: Mapping[str, int]
    ) -> None:
        def prompt(level: str | None, on: bool) -> str:
            return render(_HELLO, **switch(on), **({"reasoning_effort": level} if level else {}))

        self._levels = [
            level for level in (kind and kind.efforts) or LEVELS if prompt(level, on=True)
        ]
        self._off = switch(False) | ({"reasoning_effort": "none"} if prompt("none", False) else {})
        off = render(_HELLO, **self._off)
        settable = any(prompt(level, on=True) != off for level in self._levels)
        self._always = kind is not None and (kind.always or kind.state_after(off, None) == "open")
        # With no setting, a template that only strips old reasoning leaves it to the model.
        undecided = kind is not None and not settable and not self._always
        self._can_think = settable or self._always or (kind is not None and kind.closer in source)
        # Then "none" is kept by banning this token.
        self.opening_token = added.get(kind.opener) if kind and undecided else None
        self._always |= undecided and self._can_think and self.opening_token is None

    def variables(self, effort: str) -> Json:
        """A level that the template refuses becomes the nearest that it takes."""
        if effort == "none":
            if self._always:
                raise InvalidRequest("this model always thinks", "reasoning_effort")
            return self._off
        if not self._can_think:
            raise InvalidRequest("this model does not think", "reasoning_effort")
        wanted = LEVELS.index(effort) + 0.1  # of two that are as near, the higher
        level = min(self._levels or [effort], key=lambda one: abs(LEVELS.index(one) - wanted))
        return switch(True) | {"reasoning_effort": level}
