"""However the two pools are divided, the logits are those of the whole model."""

import re

import pytest

from tests.e2e.harness import DEVICE
from tests.ranks.support import SMALL, SMALL_ROLE, assert_close, scores, start_exact_pair, start_small_pair
from tests.worker.support import fetch, metric

BOTH_EXACT = ["--prefill-weights", "bf16", "--decode-weights", "bf16"]


@pytest.mark.parametrize(
    "shape, prefill, decode",
    [
        ("dense", 1, 2),
        ("dense", 2, 1),
        ("dense", 2, 2),
        ("dense", 2, 4),
        ("dense", 4, 2),
        ("two_kv_heads", 2, 4),
        ("one_kv_head", 4, 2),
    ],
)
def test_pools_of_any_sizes_match_one_rank(make_cluster, checkpoint, unsharded, shape, prefill, decode):
    cluster = make_cluster(checkpoint(shape))
    sender, receiver = start_exact_pair(cluster, ["--tp", prefill], ["--tp", decode])
    assert_close(scores(cluster.client), unsharded(cluster.model))
    cluster.wait_idle()
    assert [worker.ranks for worker in cluster.client.workers()] == [prefill, decode]
    assert metric(sender, "transfer_bytes_total") == metric(receiver, "transfer_bytes_total") > 0
    assert metric(sender, "transfer_failures_total") == metric(receiver, "transfer_failures_total") == 0


@pytest.mark.parametrize(
    "shape, prefill, decode",
    [("experts", "--ep", "--ep"), ("experts", "--tp", "--ep"), ("mixtral", "--ep", "--tp")],
)
def test_divided_experts_match_one_rank(make_cluster, checkpoint, unsharded, shape, prefill, decode):
    cluster = make_cluster(checkpoint(shape))
    start_exact_pair(cluster, [prefill, 2], [decode, 2])
    assert_close(scores(cluster.client), unsharded(cluster.model), experts=True)
    cluster.wait_idle()


def test_both_roles_on_the_same_ranks_match_one_rank(make_cluster, checkpoint, unsharded):
    cluster = make_cluster(checkpoint("dense"))
    start_small_pair(cluster, both=[*BOTH_EXACT, "--tp", 2], one_process=True)
    assert_close(scores(cluster.client), unsharded(cluster.model))
    cluster.wait_idle()
    assert {worker.transport for worker in cluster.client.workers()} == {"in_place"}


def test_serve_divides_each_pool_as_asked(make_cluster, checkpoint, unsharded):
    cluster = make_cluster(checkpoint("experts"))
    sizes = [*SMALL, *SMALL_ROLE["prefill"], *SMALL_ROLE["decode"]]
    cluster.serve(*sizes, *BOTH_EXACT, "--tp", 2, "--decode-ep", 4).wait_ready(2)
    assert [worker.ranks for worker in cluster.client.workers()] == [2, 4]
    assert_close(scores(cluster.client), unsharded(cluster.model), experts=True)
    assert cluster.router.stop() == 0 and "error" not in cluster.router.log()


def test_experts_are_placed_from_a_saved_scrape(make_cluster, checkpoint, unsharded, tmp_path):
    recorded = make_cluster(checkpoint("experts"))
    _, decoder = start_exact_pair(recorded, decode=["--ep", 2])
    scores(recorded.client)
    recorded.wait_idle()
    routes, most = (
        metric(decoder, "expert_tokens_total", 'layer="1"'),
        3 * metric(decoder, "computed_tokens_total"),
    )
    assert routes == most if DEVICE == "cpu" else 0 < routes <= most  # a GPU's counts may lag
    scrape = fetch(decoder.metrics, "/metrics")[1]
    assert len(re.findall(r"^baton_expert_tokens_total\{", scrape, re.MULTILINE)) == 2 * 8
    (tmp_path / "load.txt").write_text(scrape)
    recorded.close()

    cluster = make_cluster(checkpoint("experts"))
    placed = ["--ep", 2, "--expert-load", tmp_path / "load.txt"]
    _, decoder = start_exact_pair(cluster, placed, placed)
    assert "--ep 2 and the placement" in decoder.log()
    assert_close(scores(cluster.client), unsharded(cluster.model), experts=True)


@pytest.mark.parametrize("shape, division", [("dense", "--tp"), ("experts", "--tp"), ("experts", "--ep")])
def test_a_step_long_enough_to_hide_its_collectives_matches_one_rank(
    make_cluster, checkpoint, unsharded, shape, division
):
    model, lengths = checkpoint(shape), (1025, 1900, 700)
    cluster = make_cluster(model)
    start_exact_pair(cluster, [division, 2, "--step-tokens", 2048])
    assert_close(scores(cluster.client, lengths), unsharded(model, lengths), experts=shape == "experts")


def test_a_real_model_on_three_ranks_matches_one_rank(make_cluster, real_model, unsharded):
    cluster = make_cluster(real_model)
    start_exact_pair(cluster, ["--tp", 3], ["--tp", 3])
    lengths = (2, 9, 70)
    # A GPU's ranks add up BF16. In transformers, BF16 moves these logprobs by up to 0.29.
    tolerance = 0.25 if DEVICE == "cpu" else 0.5
    assert_close(scores(cluster.client, lengths), unsharded(real_model, lengths), tolerance=tolerance)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in cluster.client.generate(messages=question, temperature=0, max_tokens=12).text
    cluster.wait_idle()
