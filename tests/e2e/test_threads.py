"""Keeps every thread of the routers and workers busy at once, with little enough arithmetic for ThreadSanitizer."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.cluster.traffic import token_ids
from tests.e2e.harness import DEADLINE_S, DEVICE
from tests.support.checkpoints import write_checkpoint
from tests.worker.support import continuation

SHAPE = {"hidden_size": 64, "num_attention_heads": 2, "num_experts": 4, "num_experts_per_tok": 2}
# The pools are small, so that pages are soon reused and prefixes move to host memory.
SMALL = ["--threads", 2, "--kv-memory", "384KiB"]
HOST_TIER = ["--host-memory", "1MiB"]
NAME = ["--served-model-name", "tiny"]
LAYOUTS = {
    "combined": ["--combined", 1],
    "ranks": ["--prefill", 1, "--decode", 1, "--tp", 2],
}
ROUNDS = 6


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A dense layer, and one with experts."""
    folder = tmp_path_factory.mktemp("tiny")
    return write_checkpoint(folder, "qwen3_moe", tokenizer=True, mlp_only_layers=[0], **SHAPE)


def finish_choices(router, seed):
    answer = router.client.generate(
        **continuation(token_ids(130, seed % 2), max_tokens=8, n=2, logprobs=True)
    )
    assert answer.usage.completion_tokens == 16


def cancel_streams(router, seed):
    """One before its handoff, and one after."""
    early, late = (
        router.client.stream(**continuation(token_ids(70, f"{seed} {i}"), max_tokens=500)) for i in range(2)
    )
    router.client.workers()
    early.cancel()
    next(late)
    late.cancel()


def leave_a_constrained_stream(router, seed):
    body = {"model": "tiny", "prompt": "Hello", "stream": True, "max_tokens": 300}
    body["regex"] = f"[a-f]{{200}}{seed}"
    url = f"{router.url}/v1/completions"
    with httpx.stream("POST", url, json=body, timeout=DEADLINE_S, trust_env=False) as reply:
        assert reply.status_code == 200
        next(reply.iter_lines())


def keep_busy(cluster):
    clients = [finish_choices, cancel_streams, leave_a_constrained_stream]
    with ThreadPoolExecutor(len(clients)) as threads:
        runs = [threads.submit(client, cluster.router, seed) for seed in range(ROUNDS) for client in clients]
        for each in runs:
            each.result()
    cluster.wait_idle()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_serve_stops_cleanly_after_answers_and_cancels_at_once(make_cluster, model, layout):
    if layout == "ranks" and DEVICE != "cpu":
        pytest.skip("each rank needs a GPU of its own")
    cluster = make_cluster(model).serve(*SMALL, *HOST_TIER, *NAME, *LAYOUTS[layout])
    keep_busy(cluster)
    assert cluster.router.stop() == 0
    assert "starting it again" not in cluster.router.log()


def test_workers_found_by_name_stop_cleanly_after_answers_and_cancels_at_once(make_cluster, model):
    cluster = make_cluster(model)
    workers = cluster.start_worker("prefill", *SMALL, *HOST_TIER), cluster.start_worker("decode", *SMALL)
    names = {worker.role: [worker.address.replace("127.0.0.1", "localhost")] for worker in workers}
    cluster.start_router(*NAME, **names)
    keep_busy(cluster.wait_ready())
    assert [process.stop() for process in cluster.processes] == [0, 0, 0]
