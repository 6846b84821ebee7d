"""Writes one generation as a response, streamed or whole, and stores it."""

import threading
import time
from collections import deque

import msgspec
from msgspec.structs import replace

from kvrelay.common.protocol.vocabulary import Vocabulary
from kvrelay.proxy.api.bodies import ErrorBody
from kvrelay.proxy.api.errors import ApiError
from kvrelay.proxy.api.logprobs import LogprobWriter
from kvrelay.proxy.api.long_json import LongJson
from kvrelay.proxy.api.planner import Plan
from kvrelay.proxy.api.requests import ChatRequest
from kvrelay.proxy.api.responses.bodies import (
    IncompleteDetails,
    InputTokensDetails,
    OutputTokensDetails,
    ResponseFailure,
    ResponseObject,
    ResponseUsage,
)
from kvrelay.proxy.api.responses.events import EventWriter, with_logprobs
from kvrelay.proxy.api.responses.history import History
from kvrelay.proxy.api.responses.items import Item, new_id
from kvrelay.proxy.api.responses.output import Output
from kvrelay.proxy.api.responses.requests import (
    PACKED_REASONING,
    ReasoningOptions,
    ResponsesRequest,
    TextFormat,
    TextOptions,
)
from kvrelay.proxy.api.responses.scoring import TextScorer
from kvrelay.proxy.api.responses.store import ResponseStore, Stored, Turn, encode_compactly
from kvrelay.proxy.backend import Generation
from kvrelay.proxy.text.choices import Piece

_BYTES_PER_WORK = 256  # of the request, which a response repeats and stores


class ResponseRenderer:
    """A response is in the store before its last event, or its body, is given out."""

    def __init__(
        self,
        request: ResponsesRequest,
        history: History,
        size_bytes: int,
        store: ResponseStore,
        chat: ChatRequest,
        plan: Plan,
        generation: Generation,
        vocabulary: Vocabulary,
    ) -> None:
        self.json = LongJson()
        self.prompt_work = size_bytes // _BYTES_PER_WORK
        # The server may cut a stream off while a thread writes its end. It must end only once.
        self._ending = threading.Lock()
        self._history = history
        self._store = store
        self._generation = generation
        self._input_tokens = len(plan.prompts[0].tokens)
        self._scored = bool(chat.logprobs)
        self._with_breakdown = request.return_breakdown
        self._response = response = _begun(request, chat, plan)
        response.store &= store.limit_bytes > 0
        self._logprobs = LogprobWriter(vocabulary, self.json, as_token_ids=False)
        self._events = EventWriter(self._logprobs)
        self._output = Output(
            TextScorer(vocabulary, plan.rules) if self._scored else None,
            summarizes=bool(response.reasoning.summary or response.reasoning.generate_summary),
            packs=not response.store or PACKED_REASONING in (request.include or ()),
        )

    def first_events(self) -> bytes:
        response = msgspec.Raw(msgspec.json.encode(self._response))
        names = ("response.created", "response.in_progress")
        return b"".join(self._events.event(name, response=response) for name in names)

    def event(self, piece: Piece) -> bytes:
        return b"".join([self._events.delta(*added) for added in self._output.add(piece)])

    def last_events(self) -> bytes:
        with self._ending:
            if self._response.status != "in_progress":
                return b""
            events = self._events.delta(self._output.end(), "", []) + self._events.close()
            response = self._finished()
            return events + self._events.event(f"response.{response.status}", response=response)

    def error_events(self, error: ApiError) -> bytes:
        with self._ending:
            return self._failed(error)

    def whole(self, pieces: list[Piece]) -> bytes:
        deque(self._output.add(pieces[0]), maxlen=0)
        self._output.end()
        return msgspec.json.encode(self._finished())

    def _failed(self, error: ApiError) -> bytes:
        """Clients read the fields of `error` at its top level or below `error`, so it has both."""
        detail = msgspec.json.decode(error.body(), type=ErrorBody).error
        fields = {"code": detail.code or detail.type, "message": detail.message}
        nested = replace(detail, code=fields["code"])
        events = self._events.event("error", **fields, param=detail.param, error=nested)
        if self._response.status != "in_progress":
            return events  # it was cut off while its last events were being sent
        failure = ResponseFailure("server_error", detail.message)
        if error.status < 500:
            failure.code = "rate_limit_exceeded" if error.status == 429 else "invalid_prompt"
        self._response.status, self._response.error = "failed", failure
        for draft in self._output.drafts[-1:]:
            draft.status = "incomplete"
        self._scored = False  # nothing fills in the long arrays of these events
        return events + self._events.event("response.failed", response=self._ended())

    def _finished(self) -> ResponseObject:
        response = self._response
        if self._output.cut_short:
            response.status, response.incomplete_details = "incomplete", IncompleteDetails()
        else:
            response.status, response.completed_at = "completed", int(time.time())
        return self._ended()

    def _ended(self) -> ResponseObject:
        response, output, reports = self._response, self._output, self._generation.reports
        response.usage = ResponseUsage(
            self._input_tokens,
            InputTokensDetails(reports[0].cached_tokens),
            output.tokens,
            OutputTokensDetails(output.reasoning_tokens),
            self._input_tokens + output.tokens,
        )
        if self._with_breakdown:
            response.breakdown = [report.breakdown for report in reports]
        drafts = list(output.drafts)
        items: dict[str, Item] = {draft.id: draft.item() for draft in drafts}
        scores = {draft.id: draft.scores for draft in drafts if draft.scores and self._scored}
        if response.store:
            outputs = {name: encode_compactly(item) for name, item in items.items()}
            turn = Turn(response.id, self._history.previous, self._history.inputs, outputs)
            stored = Stored(turn, encode_compactly(response), scores if self._scored else None)
            response.store = self._store.add(stored)
        shown = [with_logprobs(items[name], scores.get(name), self._logprobs) for name in items]
        return replace(response, output=shown)


def _begun(request: ResponsesRequest, chat: ChatRequest, plan: Plan) -> ResponseObject:
    sampling = plan.prompts[0].sampling
    text_format = (request.text and request.text.format) or TextFormat(type="text")
    if text_format.type != "json_schema":
        text_format = TextFormat(type=text_format.type)
    return ResponseObject(
        id=new_id(),
        created_at=int(time.time()),
        model=chat.model or "",
        instructions=request.instructions,
        previous_response_id=request.previous_response_id,
        store=request.store is not False,
        truncation=request.truncation or "disabled",
        tools=[
            {"type": "function", **msgspec.structs.asdict(tool.function)}
            for tool in chat.tools or ()
        ],
        tool_choice=request.tool_choice or "auto",
        parallel_tool_calls=request.parallel_tool_calls is not False,
        max_tool_calls=request.max_tool_calls,
        text=TextOptions(format=text_format, verbosity="medium"),
        reasoning=replace(request.reasoning or ReasoningOptions(), experimental=None),
        top_logprobs=request.top_logprobs or 0,
        max_output_tokens=request.max_output_tokens,
        temperature=sampling.temperature if request.temperature is None else request.temperature,
        top_p=sampling.top_p if request.top_p is None else request.top_p,
        metadata=request.metadata or {},
        user=request.user,
        safety_identifier=request.safety_identifier,
        prompt_cache_key=request.prompt_cache_key,
    )
