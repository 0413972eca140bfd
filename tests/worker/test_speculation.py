"""A seeded request gives the same tokens with any drafter as with none."""

import itertools
import json

import pytest

from tests.api.support import post
from tests.cluster.traffic import outcome, token_ids
from tests.e2e.harness import DEADLINE_S, is_listening
from tests.support.checkpoints import write_checkpoint
from tests.worker.support import (
    ANY_PORT,
    PAGE_BYTES,
    alone,
    assert_same_under_preemption,
    assert_same_with_drafts,
    continuation,
    metric,
    needs_exact_bits,
    refusal,
    repeat_until_drafts_go_both_ways,
    start_pair,
    start_worker,
    together,
)

# A random model repeats itself, as lookup needs, when it is held to a few tokens.
FEW_TOKENS = {"logit_bias": {"100": 14, "101": 12, "102": 10}}
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.5, "logprobs": True, "top_logprobs": 2},
    {"temperature": 1, "top_p": 0.8, "n": 3},
    {"temperature": 0.3, "repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.01},
    {"temperature": 0.6, "stop": ["cbc"], "min_tokens": 20},
    {"temperature": 0.6, "stop_token_ids": [102], "min_tokens": 30},
    {"temperature": 0.8, "regex": "((abc|aab|d){3}-){9}", "ignore_eos": False},
]
REQUESTS = [
    continuation(token_ids(3 + 2 * seed, seed), seed=seed, max_tokens=150, **FEW_TOKENS)
    | SETTINGS[seed % len(SETTINGS)]
    for seed in range(6 * len(SETTINGS))
]


@pytest.fixture(scope="module")
def plain_answers(make_module_cluster, tiny_model):
    cluster = make_module_cluster(tiny_model)
    _, decoder = start_pair(cluster, decode=["--max-drafts", 0])
    answers = together(cluster.client, REQUESTS)
    assert metric(decoder, "draft_tokens_total") == 0
    return answers


@needs_exact_bits
@pytest.mark.parametrize("drafter", ["lookup", "model"])
def test_drafts_change_no_token(make_cluster, tiny_model, tmp_path, plain_answers, drafter):
    cluster = make_cluster(tiny_model)
    draft_model = write_checkpoint(tmp_path, seed=1, num_hidden_layers=1)
    drafting = ["--draft-model", draft_model] if drafter == "model" else []
    _, decoder = start_pair(cluster, decode=[*drafting, "--kv-memory", 16 * PAGE_BYTES])
    assert_same_with_drafts(cluster, decoder, REQUESTS, plain_answers)
    assert_same_under_preemption(cluster, decoder, REQUESTS, plain_answers)
    accepted = metric(decoder, "draft_tokens_total", "accepted")
    assert accepted == metric(decoder, "generated_tokens_total") - metric(decoder, "sequence_steps_total") > 0


@needs_exact_bits
@pytest.mark.parametrize("drafter", ["lookup", "model"])
def test_drafts_change_no_token_of_a_stream_that_fails_over(make_cluster, tiny_model, drafter):
    fields = REQUESTS[3] | {"max_tokens": 2000, "n": 2, "logprobs": True, "frequency_penalty": 0}
    plain = make_cluster(tiny_model)
    start_pair(plain, decode=["--max-drafts", 0])
    (expected,) = alone(plain.client, [fields])
    plain.close()

    cluster = make_cluster(tiny_model)
    start_worker(cluster, "prefill")
    decoder = start_worker(cluster, "decode", *(["--draft-model", tiny_model] if drafter == "model" else []))
    cluster.start_router("--failover-wait", DEADLINE_S)

    def drafted_after_a_move():
        cluster.wait_ready()
        stream = cluster.client.stream(**fields)
        start = list(itertools.islice(stream, 20))
        decoder.kill()
        decoder.start()
        assert outcome([*start, *stream]) == expected
        cluster.wait_until(lambda: is_listening(decoder.metrics), "the new worker")
        return metric(decoder, "draft_tokens_total", "accepted")

    # The stream may end before the worker does.
    cluster.wait_until(drafted_after_a_move, "a stream to move")


@pytest.mark.parametrize("drafter", ["lookup", "model"])
def test_drafted_tokens_score_as_they_do_in_a_prompt(make_cluster, tiny_model, drafter):
    """Holds on a GPU too, where a wider step may draw other tokens. A row at the wrong position, or on the KV of a
    rejected draft, would have another logprob."""
    cluster = make_cluster(tiny_model)
    draft_model = write_checkpoint(cluster.log_folder / "draft", seed=1, num_hidden_layers=1)
    drafting = ["--draft-model", draft_model] if drafter == "model" else []
    _, decoder = start_pair(cluster, decode=drafting, one_process=True)

    def scores(**fields):
        response = post(cluster, "/v1/completions", logprobs=1, return_token_ids=True, **fields)
        return [
            (each["token_ids"], each["logprobs"]["token_logprobs"]) for each in response.json()["choices"]
        ]

    def check():
        for n in (1, 3):
            fields = {
                "max_tokens": 200,
                "temperature": 0.9,
                "seed": n,
                "n": n,
                "ignore_eos": True,
            } | FEW_TOKENS
            for generated, logprobs in scores(prompt=[70], **fields):
                ((_, rescored),) = scores(prompt=[70, *generated], echo=True, max_tokens=0)
                assert logprobs == pytest.approx(rescored[1:], abs=0.15)

    repeat_until_drafts_go_both_ways(decoder, check)


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    draft = write_checkpoint(tmp_path, tokenizer=None, vocab_size=300)
    message = refusal("baton-decode", "--model", tiny_model, "--draft-model", draft, *ANY_PORT)
    assert "vocabulary of 300 ids" in message and "259" in message


def test_a_draft_model_with_another_tokenizer_is_refused(tiny_model, tmp_path):
    draft = write_checkpoint(tmp_path)
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "stand for other text" in refusal(
        "baton-decode", "--model", tiny_model, "--draft-model", draft, *ANY_PORT
    )


@needs_exact_bits
def test_a_draft_model_may_have_less_padding(make_cluster, tiny_model, tmp_path):
    answers = []
    for drafting in (["--max-drafts", 0], ["--draft-model", tiny_model]):
        cluster = make_cluster(write_checkpoint(tmp_path / drafting[0], vocab_size=264))
        start_pair(cluster, decode=drafting)
        requests = [continuation(token_ids(9, seed), seed=seed, max_tokens=80) for seed in range(4)]
        answers.append(alone(cluster.client, [*requests, requests[0] | {"logit_bias": {"263": 1}}]))
    assert any(token >= 259 for answer in answers[0] for token in answer[0][0])
    assert answers[0] == answers[1]
