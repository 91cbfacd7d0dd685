from opentelemetry import trace


async def render(job):
    trace.get_tracer("reports").start_span("render").end()
    if job.attempt == 1:
        raise ValueError("broken")
