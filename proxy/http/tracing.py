"""Exports a trace of each request over OTLP. Only this module needs the `otel` extra."""

import os
import time
from importlib.metadata import version
from itertools import islice
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvrelay.common.errors import ConfigError
from kvrelay.proxy.http.open_request import OpenRequest
from kvrelay.proxy.http.request_log import describe

MAX_SPANS = 256  # of one request, so that a batch cannot fill the exporter's queue
EXPORT_TIMEOUT_S = 3  # also how long an unreachable receiver can delay the exit
_OTLP_HTTP_PORT = 4318
# Our names that OpenTelemetry's conventions have a name for. The others get the prefix `kvrelay.`.
_ATTRIBUTES = {
    "id": "gen_ai.request.id",
    "client": "client.address",
    "method": "http.request.method",
    "path": "url.path",
    "status": "http.response.status_code",
    "error": "error.type",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


class Tracing:
    """Spans are made when their request has ended, from the times that were recorded."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        service = os.environ.get("OTEL_SERVICE_NAME") or "kvrelay"
        resource = Resource.create({"service.name": service, "service.version": version("kvrelay")})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("kvrelay")
        self._model_name = model_name

    def close(self) -> None:
        self._provider.shutdown()

    def export(self, request: OpenRequest) -> None:
        if request.scope["method"] != "POST":
            return
        offset_ns = time.time_ns() - time.monotonic_ns()
        names = (b"traceparent", b"tracestate")
        caller = {name.decode(): request.headers.get(name, b"").decode("latin-1") for name in names}
        root = self._tracer.start_span(
            "llm_request",
            TraceContextTextMapPropagator().extract(caller),
            SpanKind.SERVER,
            start_time=offset_ns + int(1e9 * request.began_s),
        )
        if not root.is_recording():
            return
        fields = describe(request)
        request.trace_id = format_trace_id(root.get_span_context().trace_id)
        root.set_attributes({_ATTRIBUTES.get(n, f"kvrelay.{n}"): v for n, v in fields.items()})
        root.set_attribute("gen_ai.request.model", self._model_name)
        if fields["outcome"] == "failed":
            root.set_status(StatusCode.ERROR, fields["error"])
        reports = request.generation.reports if request.generation else []
        phases = ((i, phase) for i, report in enumerate(reports) for phase in report.phases)
        for prompt, phase in islice(phases, MAX_SPANS):
            span = self._tracer.start_span(
                phase.name,
                set_span_in_context(root),
                attributes={"kvrelay.prompt": prompt, "kvrelay.attempt": phase.attempt},
                start_time=offset_ns + int(1e9 * phase.start_s),
            )
            if phase.worker is not None:
                span.set_attribute("kvrelay.worker", phase.worker)
            if phase.interrupted:
                span.set_status(StatusCode.ERROR, "the attempt ended here, and was tried again")
            span.end(offset_ns + int(1e9 * phase.end_s))
        root.end()


def _exporter(endpoint: str) -> SpanExporter:
    url = urlsplit(endpoint)
    has_path = bool(url.path.strip("/"))
    over_http = url.scheme != "grpc" and (has_path or url.port == _OTLP_HTTP_PORT)
    variables = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = next(filter(None, map(os.environ.get, variables)), None)
    match protocol or ("http/protobuf" if over_http else "grpc"):
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

            insecure = url.scheme != "https"
            return grpc.OTLPSpanExporter(url.netloc, insecure, timeout=EXPORT_TIMEOUT_S)
        case "http/protobuf" if url.scheme != "grpc":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

            full = endpoint if has_path else url._replace(path="/v1/traces").geturl()
            return http.OTLPSpanExporter(full, timeout=EXPORT_TIMEOUT_S)
    raise ConfigError(f"the OTLP protocol {protocol!r} cannot be used with {endpoint}")
