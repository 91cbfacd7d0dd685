import { NodeTracerProvider, SimpleSpanProcessor } from "@opentelemetry/sdk-trace-node";

const id = (context) => (context ? context.traceId + context.spanId : "");
const exporter = {
  export(spans, done) {
    for (const span of spans) {
      const links = span.links.map((link) => id(link.context));
      const failed = span.status.code === 2;
      const ids = { id: id(span.spanContext()), parent: id(span.parentSpanContext), links };
      console.log("span", JSON.stringify({ name: span.name, failed, ...ids }));
    }
    done({ code: 0 });
  },
};
new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] }).register();
