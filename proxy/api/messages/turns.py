"""Turns Anthropic's system prompt and turns into the neutral request's messages."""

import itertools
import re
from collections.abc import Iterable, Iterator

from kvrelay.proxy.api import limits
from kvrelay.proxy.api.messages.requests import (
    AssistantBlock,
    AssistantTurn,
    CountTokensRequest,
    OnlyTextParam,
    SomeThinkingTurns,
    SystemTurn,
    TextBlockParam,
    ThinkingBlockParam,
    ToolResultBlockParam,
    ToolUseBlockParam,
    UserTurn,
)
from kvrelay.proxy.api.messages.signatures import omitted_thinking
from kvrelay.proxy.api.neutral import AssistantParts
from kvrelay.proxy.api.requests import Message, RefusalPart, TextPart
from kvrelay.proxy.text.invalid import InvalidRequest

AnyBlock = AssistantBlock | ToolResultBlockParam | OnlyTextParam
Text = TextBlockParam | OnlyTextParam
Placed = tuple[str, AnyBlock]  # a block, after its path in the body

# Claude Code starts `system` with this line, which differs in each request and is no instruction.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def neutral_messages(request: CountTokensRequest) -> list[Message]:
    """Consecutive turns of one role are one turn."""
    messages: list[Message] = []
    for role, turns in itertools.groupby(_shown_turns(request), key=lambda turn: turn[0]):
        blocks = [block for _, some in turns for block in some]
        if role is AssistantTurn:
            messages.append(_assistant(blocks))
        elif role is UserTurn:
            messages += _user(blocks)
        else:
            messages.append(Message(role="system", content=_text_parts(blocks)))
    if len(messages) > limits.MAX_MESSAGES:
        raise InvalidRequest(f"has over {limits.MAX_MESSAGES} turns and tool results", "messages")
    _clear_thinking(messages, request)
    return messages


def _shown_turns(request: CountTokensRequest) -> Iterator[tuple[type, list[Placed]]]:
    """The role and the blocks of each turn that the model is to see."""
    system = _placed(request.system or [], "system")
    if system and isinstance(first := system[0][1], Text):
        first.text = _BILLING_LINE.sub("", first.text)
        system = system if first.text else system[1:]
    if system:
        yield SystemTurn, system
    turns = request.messages
    last_user = max((i for i, turn in enumerate(turns) if isinstance(turn, UserTurn)), default=0)
    for i, turn in enumerate(turns):
        if isinstance(turn, SystemTurn):
            cleared = turn.clear_at == "next_user_message" and i < last_user
            if cleared or not turn.content:
                continue
        yield type(turn), _placed(turn.content or [], f"messages[{i}].content")


def _placed(content: str | Iterable[AnyBlock], param: str) -> list[Placed]:
    if isinstance(content, str):
        return [(param, TextBlockParam(text=content))]
    placed = [(f"{param}[{i}]", block) for i, block in enumerate(content)]
    for path, block in placed:
        if isinstance(block, Text) and block.citations:
            raise InvalidRequest("not supported; it may only be [] or null", f"{path}.citations")
    return placed


def _text_parts(blocks: list[Placed]) -> list[TextPart | RefusalPart]:
    return [TextPart(block.text) for _, block in blocks if isinstance(block, Text)]


def _user(blocks: list[Placed]) -> list[Message]:
    """Results come first, since templates want them straight after their calls."""
    results = [_result(b, path) for path, b in blocks if isinstance(b, ToolResultBlockParam)]
    parts = _text_parts(blocks)
    return [*results, Message(role="user", content=parts)] if parts or not results else results


def _result(block: ToolResultBlockParam, path: str) -> Message:
    blocks = _placed(block.content or "", f"{path}.content")
    text = "\n".join(one.text for _, one in blocks if isinstance(one, Text))
    failed = block.is_error or block.status == "failed"
    if failed and not text.startswith("Error"):  # no chat template has a place for the flag
        text = f"Error: {text}" if text else "Error"
    return Message(role="tool", content=text, tool_call_id=block.tool_use_id)


def _assistant(blocks: list[Placed]) -> Message:
    """Redacted thinking is left out: only Anthropic can decrypt it."""
    parts = AssistantParts()
    for path, block in blocks:
        match block:
            case TextBlockParam():
                parts.texts.append(block.text)
            case ThinkingBlockParam():
                try:
                    parts.thoughts.append(block.thinking or omitted_thinking(block.signature or ""))
                except ValueError:
                    raise InvalidRequest("has been altered", f"{path}.signature") from None
            case ToolUseBlockParam():
                parts.add_call(block.id, block.name, block.input)
    return parts.message()


def _clear_thinking(messages: list[Message], request: CountTokensRequest) -> None:
    """A loop of calls and their results counts as one assistant turn."""
    if not (request.context_management and request.context_management.edits):
        return
    keep = request.context_management.edits[0].keep or SomeThinkingTurns(1)
    if not isinstance(keep, SomeThinkingTurns):
        return
    later_turns, thought = 0, False
    for message in reversed(messages):
        if message.role == "user":
            later_turns, thought = later_turns + thought, False
        elif later_turns >= keep.value:
            message.reasoning_content = None
        elif message.reasoning_content:
            thought = True
