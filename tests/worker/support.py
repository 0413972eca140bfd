"""Workers whose metrics a test can read."""

import urllib.error
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.traffic import outcome, token_ids
from tests.e2e.harness import BIN, DEVICE, free_address, run, wait_until

ANY_PORT = ["--listen", "127.0.0.1:0"]
# Of the tiny checkpoint: layers x KV heads x K and V x tokens x (8-bit values and a scale).
PAGE_BYTES = 2 * 2 * 2 * 64 * (64 + 4)

needs_exact_bits = pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU gives the same bits in any batch")


def refusal(*command):
    result = run(*command, check=False)
    assert result.returncode != 0 and not result.stdout
    return result.stderr


def fetch(address, path):
    """The status and the body."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://{address}{path}"
        ) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


def metric(worker, name, label=""):
    """The sum of a metric's series whose labels hold `label`."""
    samples = (line.rsplit(" ", 1) for line in fetch(worker.metrics, "/metrics")[1].splitlines())
    return sum(
        float(value)
        for series, value in samples
        if series.split("{")[0] == f"baton_{name}" and label in series
    )


def start_worker(cluster, role, *arguments):
    address = free_address()
    worker = cluster.start_worker(role, "--threads", 1, "--metrics", address, *arguments)
    worker.metrics = address
    return worker


def start_pair(cluster, both=(), prefill=(), decode=(), one_process=False):
    """Starts the two roles and a router, and returns the process of each role."""
    if one_process:
        address, metrics = free_address(), free_address()
        command = [
            BIN / "baton",
            "worker",
            "--model",
            cluster.model,
            "--listen",
            address,
            "--metrics",
            metrics,
        ]
        worker = cluster.start_process([*command, "--threads", 1, *both, *prefill, *decode])
        worker.metrics = metrics
        cluster.start_router(prefill=[address], decode=[address])
        workers = worker, worker
    else:
        workers = (
            start_worker(cluster, "prefill", *both, *prefill),
            start_worker(cluster, "decode", *both, *decode),
        )
        cluster.start_router()
    cluster.wait_ready(2)
    return workers


def continuation(token_ids, **fields):
    """The fields of a request that runs to its max_tokens."""
    return {"token_ids": token_ids, "ignore_eos": True} | fields


def alone(client, requests):
    return [outcome(client.stream(**fields)) for fields in requests]


def together(client, requests):
    streams = [client.stream(**fields) for fields in requests]
    with ThreadPoolExecutor(len(streams)) as threads:
        return list(threads.map(outcome, streams))


def repeat_until_drafts_go_both_ways(decoder, check):
    """How many drafts there are depends on the timing of steps, so a busy machine may need more passes."""

    def seen_both():
        check()
        return all(metric(decoder, "draft_tokens_total", result) > 0 for result in ("accepted", "rejected"))

    wait_until(seen_both, "accepted and rejected drafts")


def assert_same_with_drafts(cluster, decoder, requests, expected):
    def check():
        assert alone(cluster.client, requests) == expected

    repeat_until_drafts_go_both_ways(decoder, check)


def assert_same_under_preemption(cluster, decoder, requests, expected):
    """A busy machine may start the requests too far apart to crowd the pool, so it tries until they do."""
    before = metric(decoder, "preemptions_total")

    def crowded():
        assert together(cluster.client, requests) == expected
        return metric(decoder, "preemptions_total") > before

    cluster.wait_until(crowded, "a pre-emption")
    cluster.wait_idle()


def assert_a_hot_prefix_is_fetched(cluster, prefillers):
    """Adds a decode worker and a router, and sends bursts with one prefix until a peer has fetched it."""
    start_worker(cluster, "decode")
    cluster.start_router()
    cluster.wait_ready()
    prefix = token_ids(1024, 0)
    requests = [
        continuation(prefix + token_ids(500, 1 + i), max_tokens=8, seed=i, logprobs=True) for i in range(6)
    ]
    expected = alone(cluster.client, requests)

    def fetched():
        salt = {"cache_salt": uuid.uuid4().hex}
        cluster.client.generate(token_ids=[*prefix, 5], max_tokens=1, **salt)
        assert together(cluster.client, [fields | salt for fields in requests]) == expected
        return sum(metric(each, "cache_hit_tokens_total", "peer") for each in prefillers) >= len(prefix)

    cluster.wait_until(fetched, "the burst to spill onto the other worker")
    cluster.wait_idle()
