"""What a worker of one rank does, a worker of several does too."""

import re

import pytest

from tests.cluster.traffic import token_ids
from tests.e2e.client import Answer
from tests.ranks.support import EXACT, SMALL, assert_close, scores, start_small_pair
from tests.support.checkpoints import write_checkpoint
from tests.support.quantized import write_quantized
from tests.worker import test_speculation
from tests.worker.support import (
    PAGE_BYTES,
    alone,
    assert_a_hot_prefix_is_fetched,
    assert_same_under_preemption,
    assert_same_with_drafts,
    continuation,
    metric,
    needs_exact_bits,
    start_pair,
    start_worker,
)

# One of each setting, with logprobs, choices, penalties, stops and a grammar among them.
REQUESTS = test_speculation.REQUESTS[-len(test_speculation.SETTINGS) :]
RANK_PAGE_BYTES = PAGE_BYTES // 2


@needs_exact_bits
@pytest.mark.parametrize("shape, division", [("two_kv_heads", ["--tp", 2]), ("experts", ["--ep", 2])])
def test_drafts_change_no_token(make_cluster, checkpoint, tmp_path, shape, division):
    def start(*drafting):
        cluster = make_cluster(checkpoint(shape))
        pool = ["--kv-memory", 14 * RANK_PAGE_BYTES]
        return cluster, start_pair(cluster, both=division, decode=[*drafting, *pool])[1]

    plain, _ = start("--max-drafts", 0)
    expected = alone(plain.client, REQUESTS)
    plain.close()
    for drafting in ([], ["--draft-model", write_checkpoint(tmp_path, seed=1, num_hidden_layers=1)]):
        cluster, decoder = start(*drafting)
        assert_same_with_drafts(cluster, decoder, REQUESTS, expected)
        assert_same_under_preemption(cluster, decoder, REQUESTS, expected)
        cluster.close()


def test_choices_grammars_and_prompt_scores_reach_every_rank(make_cluster, checkpoint):
    """A rank that drew another token than rank 0 would end the worker."""
    cluster = make_cluster(checkpoint("dense"))
    start_small_pair(cluster, both=["--tp", 2])
    pattern = r"([a-f]{2}-[0-9]{3};){3}"
    responses = list(
        cluster.client.stream(token_ids=token_ids(70, 0), regex=pattern, n=3, seed=1, max_tokens=30)
    )
    texts = {Answer.join(responses, index).text for index in range(3)}
    assert len(texts) == 3 and all(re.fullmatch(pattern, text) for text in texts)
    prompt = token_ids(150, 1)
    echoed = cluster.client.stream(**continuation(prompt, echo=True, logprobs=True, max_tokens=1))
    rows = [row.chosen for piece in echoed if piece.echo for row in piece.logprobs]
    assert [row.token_id for row in rows] == prompt and all(row.logprob < 0 for row in rows[1:])
    cluster.wait_idle()


def test_an_evicted_prefix_comes_back_from_every_rank_s_host_memory(make_cluster, checkpoint):
    cluster = make_cluster(checkpoint("two_kv_heads"))
    both = ["--tp", 2, "--kv-memory", 12 * RANK_PAGE_BYTES]
    prefiller, _ = start_pair(cluster, both, ["--host-memory", "4MiB"], ["--max-batch", 8])
    requests = [continuation(token_ids(5 * 64 + 9, i), max_tokens=8, seed=i, logprobs=True) for i in range(5)]
    answers = []
    for fields in requests:
        answers += alone(cluster.client, [fields])
        cluster.wait_idle()
    assert metric(prefiller, "pages", "host") == 25
    assert alone(cluster.client, requests[:1])[0][0][0] == answers[0][0][0]
    assert metric(prefiller, "cache_hit_tokens_total", "host") == 5 * 64


@needs_exact_bits
def test_a_hot_prefix_is_fetched_from_the_ranks_of_a_peer(make_cluster, tmp_path):
    # Much arithmetic for little KV, so that fetching is the quicker way however busy the machine is.
    cluster = make_cluster(write_checkpoint(tmp_path, hidden_size=512, intermediate_size=4096))
    prefillers = [start_worker(cluster, "prefill", "--tp", 2) for _ in range(2)]
    assert_a_hot_prefix_is_fetched(cluster, prefillers)


@pytest.fixture(scope="module")
def quantized_pair(make_session_cluster, tmp_path_factory):
    """A model, its 4-bit copy, and the scores() of workers of one rank that decode with the copy."""
    shape = {"intermediate_size": 256}
    base, copy = write_checkpoint(tmp_path_factory.mktemp("base"), **shape), tmp_path_factory.mktemp("copy")
    write_quantized(copy, "compressed", **shape)
    cluster = make_session_cluster(base)
    start_small_pair(cluster, EXACT, ["--decode-model", copy])
    expected = scores(cluster.client)
    cluster.close()
    return base, copy, expected


@pytest.mark.parametrize("program", ["baton-decode", "worker", "serve"])
def test_a_decode_model_runs_in_each_program(make_cluster, unsharded, quantized_pair, program):
    base, copy, expected = quantized_pair
    cluster = make_cluster(base)
    flags = ["--decode-model", copy, "--tp", 2]
    if program == "serve":
        cluster.serve(*SMALL, "--prefill-weights", "bf16", *flags).wait_ready(2)
    elif program == "worker":
        start_small_pair(cluster, ["--prefill-weights", "bf16"], flags, one_process=True)
    else:
        start_small_pair(cluster, EXACT, flags)
    assert any(f"decode weights of {copy}" in process.log() for process in cluster.processes)
    seen = scores(cluster.client)
    assert_close(seen, expected)  # the checkpoint's own scales serve every shard
    assert abs(expected - unsharded(base)).max() > 2 * abs(expected - seen).max()
