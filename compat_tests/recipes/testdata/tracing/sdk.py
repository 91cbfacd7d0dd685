import json

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider


def id_of(context):
    return f"{context.trace_id:032x}{context.span_id:016x}" if context else ""


class Printer(SpanProcessor):
    def on_end(self, span):
        ids = {"id": id_of(span.context), "parent": id_of(span.parent), "links": [id_of(x.context) for x in span.links]}
        print("span", json.dumps({"name": span.name, "failed": not span.status.is_ok, **ids}), flush=True)


provider = TracerProvider()
provider.add_span_processor(Printer())
trace.set_tracer_provider(provider)
