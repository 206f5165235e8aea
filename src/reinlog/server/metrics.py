"""What Prometheus is told."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from reinlog import events as ev

_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"reinlog_{name}", about, labels, registry=registry)

        self.requests = counter("http_requests", "Requests answered.", "status")
        self._runs = counter("runs", "Runs that have ended.", "subtype")
        self._model_calls = counter("model_calls", "Model calls.", "outcome")
        self._tool_calls = counter("tool_calls", "Tool calls.", "status")
        self._tokens = counter("tokens", "Tokens that were reported.", "direction")
        self._cost = counter("cost_usd", "Confirmed cost.")
        about = "The wait for a model's first token."
        self._first_token = Histogram("reinlog_first_token_seconds", about, buckets=_SECONDS, registry=registry)

    def gauge(self, name: str, about: str, read: Callable[[], float]) -> None:
        Gauge(f"reinlog_{name}", about, registry=self._registry).set_function(read)

    def observe(self, event: ev.LiveEvent) -> None:
        match event:
            case ev.FromChild() if not isinstance(event.event, ev.RunEnded):
                self.observe(event.event)
            case ev.ModelReplied():
                self._model_calls.labels("replied").inc()
                self._tokens.labels("in").inc(event.usage.prompt)
                self._tokens.labels("out").inc(event.usage.output)
                self._first_token.observe(event.ttft_ms / 1000)
                self._cost.inc(float(event.cost_usd or 0))
            case ev.ModelFailed() | ev.EmbeddingCharged():
                self._model_calls.labels("failed").inc(isinstance(event, ev.ModelFailed))
                self._cost.inc(float(event.cost_usd or 0))
            case ev.ToolFinished():
                self._tool_calls.labels(event.status).inc()
            case ev.RunEnded():
                self._runs.labels(event.subtype).inc()

    def as_text(self) -> bytes:
        return generate_latest(self._registry)
