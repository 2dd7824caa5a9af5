from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from unpooled.protocol.messages import Call
from unpooled.settings import REQUEST_BUCKETS


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.parties = Gauge("unpooled_parties_connected", "Workers connected.", registry=registry)
        self.running = Gauge("unpooled_requests_running", "Requests under way.", registry=registry)
        self.waiting = Gauge(
            "unpooled_requests_waiting", "Requests that wait for an absent or busy party.", registry=registry
        )
        self.requests = Histogram(
            "unpooled_request_seconds",
            "Analysts' requests, by outcome.",
            ["outcome"],
            buckets=REQUEST_BUCKETS,
            registry=registry,
        )
        calls = Counter("unpooled_calls", "Ranks' collective calls.", ["client"], registry=registry)
        sizes = Counter("unpooled_call_bytes", "Payload sent in those calls.", ["client"], registry=registry)
        self._calls = {
            name: (calls.labels(name), sizes.labels(name)) for name in ("sdk", "xgboost", "worker")
        }

    def count_call(self, client: str, call: Call) -> None:
        calls, sizes = self._calls[client]
        calls.inc()
        sizes.inc(call.size)
