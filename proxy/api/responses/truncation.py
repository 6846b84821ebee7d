"""Drops the oldest messages of a conversation that does not fit the context."""

import bisect
import dataclasses
from collections.abc import Callable

from msgspec.structs import replace

from kvrelay.proxy.api.planner import Capacity, Plan
from kvrelay.proxy.api.requests import ChatRequest, Message
from kvrelay.proxy.text.invalid import InvalidRequest

ANSWER_FRACTION = 1 / 8  # of the context: the room to leave for an answer that has no limit


def plan_truncated(
    make_plan: Callable[[ChatRequest, Capacity], Plan], chat: ChatRequest, capacity: Capacity
) -> Plan:
    """The plan that drops the fewest messages. If none fits, that of the shortest conversation."""
    groups = _groups(chat.messages)
    most_tokens = capacity.context * (1 if chat.max_tokens else 1 - ANSWER_FRACTION)

    def plan_without(dropped: int) -> Plan:
        pairs = zip(chat.messages, groups, strict=True)
        kept = [message for message, group in pairs if group is None or group >= dropped]
        return make_plan(replace(chat, messages=kept), capacity)

    def fitting(dropped: int) -> Plan | None:
        try:
            plan = plan_without(dropped)
        except InvalidRequest as error:
            if error.code != "context_length_exceeded":
                raise
            return None
        return plan if len(plan.prompts[0].tokens) <= most_tokens else None

    if plan := fitting(0):
        return plan
    last = max((group for group in groups if group is not None), default=0)
    plan = plan_without(bisect.bisect_left(range(last), True, key=lambda n: bool(fitting(n))))
    return _counting_calls_of(chat, plan)


def _counting_calls_of(chat: ChatRequest, plan: Plan) -> Plan:
    """Some formats number their ids, and the client still has the calls that were dropped."""
    if plan.rules.calls is None:
        return plan
    count = sum(len(message.tool_calls or ()) for message in chat.messages)
    calls = dataclasses.replace(plan.rules.calls, earlier_calls=count)
    return dataclasses.replace(plan, rules=dataclasses.replace(plan.rules, calls=calls))


def _groups(messages: list[Message]) -> list[int | None]:
    """For each message, the number of the group that it is dropped with. The last group stays.

    A group is a user's message with all that answers it. After the user's last message, it is one
    turn of the assistant's with its results. System messages and that last message have no group.
    """
    asked = max((i for i, one in enumerate(messages) if one.role == "user"), default=-1)
    groups: list[int | None] = []
    number = 0
    for i, message in enumerate(messages):
        number += message.role == ("user" if i <= asked else "assistant")
        groups.append(None if i == asked or message.role in ("system", "developer") else number)
    if asked >= 0 and all(group is None for group in groups[asked:]):
        groups[asked] = number
    return groups
