"""Times speculation through the router: python -m tests.worker.benchmark MODEL_FOLDER [--draft-model FOLDER]

One server runs for each drafter, and they take turns at each request, so that they share the machine's noise.
Times are those of whole HTTP requests, with the prompt in the cache. BATON_DEVICE chooses the device.
"""

import argparse
import http.client
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tests.e2e.harness import Cluster
from tests.worker.support import metric, start_pair

CODE = '''def merge_intervals(intervals):
    """Merges the intervals that overlap."""
    merged = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged


def total_length(intervals):
    """Counts each point once."""
    return sum(end - start for start, end in merge_intervals(intervals))
'''
NOTICE = (
    "The harbour ferry will not run between 3 and 17 March, while the northern landing stage is rebuilt. A bus will "
    "leave the fish market every twenty minutes, and will call at the library, the old customs house and the "
    "lighthouse road. Season tickets remain valid on the bus. Bicycles cannot be carried, but may be left free of "
    "charge in the shed behind the ticket office. Passengers who need step-free access should ring the harbour "
    "master a day before they travel, so that a taxi can be arranged at no extra cost."
)
REUSE = [
    f"Rename the variable merged to result, and give the whole code again.\n\n```python\n{CODE}```",
    f"Add type hints to this code, and change nothing else.\n\n```python\n{CODE}```",
    f"Repeat this notice word for word.\n\n{NOTICE}",
    f"Copy this notice, with April in place of March.\n\n{NOTICE}",
]
CHAT = [
    "Why do leaves change colour in autumn?",
    "Tell me a short story about a clockmaker who loses track of time.",
    "How should I prepare for my first long hike?",
    "What did the printing press change in Europe?",
]
# Each is the prompts, the temperature, and how many streams send a prompt at once.
TRAFFIC = {
    "The answer reuses the prompt": (REUSE, 0, 1),
    "Open chat": (CHAT, 0.7, 1),
    "Temperature 1.2": (CHAT, 1.2, 1),
    "128 streams": (CHAT, 0.7, 128),
}
COUNTERS = [
    ("generated_tokens_total", ""),
    ("sequence_steps_total", ""),
    ("draft_tokens_total", ""),
    ("draft_tokens_total", "accepted"),
]


class Server:
    """A worker with both roles, and a router."""

    def __init__(self, cluster: Any, drafting: list[object]) -> None:
        self.cluster = cluster
        _, self.worker = start_pair(cluster, both=["--threads", 0], decode=drafting, one_process=True)

    def chat(self, prompt: str, **fields: object) -> int:
        connection = http.client.HTTPConnection(self.cluster.router.http)
        body = json.dumps({"messages": [{"role": "user", "content": prompt}]} | fields)
        connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
        tokens: int = json.load(connection.getresponse())["usage"]["completion_tokens"]
        connection.close()
        return tokens

    def time(self, prompt: str, streams: int, **fields: object) -> list[float]:
        """The seconds and the tokens, and then the growth of each counter."""
        self.chat(prompt, max_tokens=1)
        before = self.counters()
        start = time.perf_counter()
        tokens = self.chat(prompt, n=streams, ignore_eos=streams > 1, **fields)
        seconds = time.perf_counter() - start
        return [seconds, tokens, *(now - then for now, then in zip(self.counters(), before))]

    def counters(self) -> list[float]:
        return [metric(self.worker, *counter) for counter in COUNTERS]


def compare(servers: dict[str, Server], traffic: str, max_tokens: int, passes: int) -> None:
    prompts, temperature, streams = TRAFFIC[traffic]
    samples: dict[str, list[list[float]]] = {name: [] for name in servers}
    for seed, prompt in enumerate(prompts * passes):
        for name, server in servers.items():
            fields = {"temperature": temperature, "seed": seed, "max_tokens": max_tokens}
            samples[name].append(server.time(prompt, streams, **fields))
    rates = []
    for name, rows in samples.items():
        seconds, tokens, generated, steps, drafted, accepted = map(sum, zip(*rows))
        rates.append(tokens / seconds)
        print(
            f"{traffic}, {name}: {rates[-1]:,.1f} tokens/s ({rates[-1] / rates[0]:.2f} times), "
            f"{generated / steps:.2f} a step, {accepted:.0f} of {drafted:.0f} drafts accepted",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft-model")
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--passes", type=int, default=1, help="over each kind of traffic's prompts")
    parser.add_argument("--traffic", nargs="+", choices=TRAFFIC, default=TRAFFIC)
    options = parser.parse_args()
    drafters: dict[str, list[object]] = {"no drafts": ["--max-drafts", 0], "lookup": []}
    if options.draft_model:
        drafters["draft model"] = ["--draft-model", options.draft_model]
    with ExitStack() as stack:
        clusters = []
        for _ in drafters:
            clusters.append(Cluster(options.model, Path(stack.enter_context(tempfile.TemporaryDirectory()))))
            stack.callback(clusters[-1].close)
        # A process is killed when the thread that started it ends, so these threads outlast the servers' use.
        starters = stack.enter_context(ThreadPoolExecutor(len(drafters)))
        servers = dict(zip(drafters, starters.map(Server, clusters, drafters.values())))
        for traffic in options.traffic:
            compare(servers, traffic, options.max_tokens, options.passes)


if __name__ == "__main__":
    main()
