"""baton bench replay and baton plan, run as a user would."""

import json
import random

import pytest

from tests.e2e.harness import run


def replay(*arguments):
    return json.loads(run("baton", "bench", "replay", "--json", *arguments).stdout)


def write_steps(path, prefill_ms, decode_ms):
    """What `bench step` would print for a device with these times, which are functions of batch and tokens."""
    cases = [("prefill", 1, tokens, prefill_ms) for tokens in (8, 64, 1024, 4096)]
    cases += [
        ("decode", batch, tokens, decode_ms) for batch, tokens in ((1, 100), (8, 100), (64, 100), (16, 8000))
    ]
    lines = [
        {"case": f"{phase}:{batch}:{tokens}", "batch": batch, "tokens": tokens, "ms": time(batch, tokens)}
        for phase, batch, tokens, time in cases
    ]
    lines.append({"case": "decode:1:100:drafts=4", "batch": 1, "tokens": 100, "ms": 1e6})
    path.write_text(
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, lines))
    )  # as an editor on Windows might leave it
    return path


@pytest.fixture
def slow_steps(tmp_path):
    return write_steps(
        tmp_path / "steps.jsonl",
        lambda _, tokens: 20 + tokens * 2 + tokens * tokens / 2 * 1e-4,
        lambda batch, tokens: 200 + batch * 5 + batch * tokens * 0.02,
    )


def test_an_idle_cluster_takes_as_long_as_the_measured_steps(slow_steps):
    report = replay("--steps", slow_steps, "--concurrency", 1, "--requests", 3, "--input-tokens", 2000)
    assert report["simulated"] and report["completed"] == 3
    assert report["ttft_ms"]["p50"] == pytest.approx(20 + 4000 + 200 + 245, rel=0.01)
    assert report["tpot_ms"]["p50"] == pytest.approx(205 + 2064 * 0.02, rel=0.01)


def token_ms(*arguments, streams=1):
    traffic = ["--concurrency", streams, "--requests", streams, "--input-tokens", 2, "--output-tokens", 100]
    return replay("--prefill", 1, "--decode", 1, *traffic, *arguments)["tpot_ms"]["p50"]


def test_ranks_divide_a_step_and_add_their_collectives():
    """The shape has 80 layers 8,192 wide, and 128,256 logits. Launch gaps take 12 us a layer."""
    model, free = ["--model", "llama-70b"], ["--collective-latency", 0, "--host-link", 1e6]
    ideal = token_ms(*model, "--tp", 4, *free)
    assert ideal - 0.96 == pytest.approx((token_ms(*model) - 0.96) / 4, rel=0.01)
    sent_bytes = 3 / 4 * (160 * 2 * 8192 * 2 + 128256 * 4)
    for links, speed in [(["--host-link", 2], 2), (["--gpus-per-host", 2, "--network-link", 1], 1)]:
        cost = token_ms(*model, "--decode-tp", 4, "--collective-latency", 20, *links) - ideal
        assert cost == pytest.approx(161 * 0.02 + sent_bytes / speed / 1e6, rel=0.01)


def test_a_step_reads_only_the_experts_that_its_tokens_choose(tmp_path):
    def step_ms(batch, tokens):
        return 10 + batch * (0.1 + tokens / 1e4) + 100 * (1 - (1 - 8 / 128) ** batch)

    steps = write_steps(tmp_path / "steps", lambda _, tokens: tokens / 1e3, step_ms)
    model = ["--model", "qwen3-30b-a3b"]
    for streams in (1, 32):
        assert token_ms(*model, "--steps", steps, streams=streams) == pytest.approx(
            step_ms(streams, 50), rel=0.03
        )
    assert token_ms(*model, "--tp", 4, streams=4) < token_ms(*model, "--ep", 4, streams=4)


def test_a_plan_counts_every_gpu_and_says_what_is_modelled():
    options = ["--model", "llama-70b", "--device-memory", "40GiB", "--prefill-tp", 4, "--decode-tp", 2]
    options += ["--rate", 2, "--requests", 50, "--ttft-limit", 1000, "--tpot-limit", 50]
    plan = json.loads(run("baton", "plan", "--json", *options).stdout)
    assert [(each["layout"], each["gpus"]) for each in plan["layouts"]] == [("separate", 6), ("together", 4)]
    assert "Modelled, not measured" in plan["basis"]


def test_placement_beats_its_rivals_on_conversations(tmp_path):
    generator, histories, lines = random.Random(1), [[] for _ in range(40)], []
    for number in range(400):
        history = generator.choice(histories)
        history += [2 * number, 2 * number + 1]
        entry = {"timestamp": 25 * number, "input_length": 512 * len(history), "output_length": 4}
        lines.append(json.dumps(entry | {"hash_ids": history}))
    (tmp_path / "trace").write_text("\n".join(lines))
    cluster = [tmp_path / "trace", "--prefill", 4, "--decode", 1, "--prefill-cache-tokens", 80000]
    own = replay(*cluster)
    for rule in ("round-robin", "least-loaded", "overlap"):
        rival = replay(*cluster, "--placement", rule)
        assert (
            own["cached_tokens"] > rival["cached_tokens"] and own["ttft_ms"]["p90"] < rival["ttft_ms"]["p90"]
        )
    assert replay(*cluster, "--host-cache-tokens", 200000)["cached_tokens"] > own["cached_tokens"]


@pytest.mark.parametrize(
    "lines",
    [
        [
            "TIMESTAMP,ContextTokens,GeneratedTokens",
            "2023-12-31 23:59:59.5,700,3",
            "2024-01-01 00:00:09.5+00:00,90,5",
        ],
        [
            '"TIMESTAMP","ContextTokens","GeneratedTokens"',
            '"2023-12-31T23:59:59.5Z","700","3"',
            "2024-01-01T00:00:09.5Z, 90, 5",
            ",,",
        ],
        [
            '{"timestamp": 10500, "input_length": 90, "output_length": 5}',
            '{"timestamp": 500, "input_length": 700, "output_length": 3, "hash_ids": [4, 5]}',
        ],
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, lines):
    (tmp_path / "clean").write_text("\n".join(lines))
    (tmp_path / "windows").write_bytes(("\ufeff" + "\r\n\r\n".join(lines) + "\r\n").encode())
    report = replay(tmp_path / "clean", "--speed", 2)
    assert (report["input_tokens"], report["output_tokens"], round(report["duration_s"])) == (790, 8, 5)
    assert replay(tmp_path / "windows", "--speed", 2) == report


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("", [], "holds no requests"),
        ("a,b,c\n", [], "line 1: "),
        ('{"timestamp": 0, "input_length": 5, "output_length": 1}\n\0\n{', [], "save it as UTF-8"),
        ('\n{"timestamp": 0, "input_length": 5}', [], "line 2: Object item not found: output_length"),
        ('{"timestamp": 0, "input_length": -5, "output_length": 1}', [], "lengths must be"),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46,374\n", [], "line 2: expected a row"),
        ('TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46,"1,374",9', [], "expected a row"),
        ("", ["--prefill", 1000, "--decode", 1], "1000 workers"),
        ("", ["--prefill", 2], "--prefill and --decode together"),
        ("", ["--model", "llama-70b", "--device-memory", "40GB"], "raise --device-memory"),
        ("", ["--tp", 3], "the sizes that divide it are 1, 2, 4, 8, 16"),
        ("", ["--ep", 2], "no experts"),
        ("", ["--model", "qwen3-30b-a3b", "--ep", 2, "--decode-tp", 4], "leave out"),
        ("", ["--steps", __file__], "output of `baton bench step`"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, text, arguments, message):
    (tmp_path / "trace").write_text(text)
    result = run("baton", "bench", "replay", tmp_path / "trace", *arguments, check=False)
    assert result.returncode != 0 and message in result.stderr


def test_a_damaged_trace_is_replayed_or_refused(tmp_path):
    traces = [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-12-31 23:59:58.5,70,3\n2023-12-31 23:59:59,9,5\n",
        '{"timestamp": 5, "input_length": 600, "output_length": 3, "hash_ids": [4, 5]}\n' * 2,
    ]
    scraps = ["", "-", ".", ",", "\n", "\0", "nan", "e999", "9" * 30, "0", '"', "[", "null"]
    generator, codes = random.Random(1), set()
    for number in range(40):
        text = generator.choice(traces)
        at = generator.choice([at for at, mark in enumerate(text) if not mark.isalpha()])
        (tmp_path / str(number)).write_text(text[:at] + generator.choice(scraps) + text[at + 1 :])
        result = run(
            "baton", "bench", "replay", tmp_path / str(number), "--speed", 0, "--both", 1, check=False
        )
        assert result.returncode == 0 or str(tmp_path) in result.stderr, result.stderr
        codes.add(result.returncode)
    assert codes == {0, 1}


def test_a_plan_is_enough_and_one_worker_fewer_is_not(slow_steps):
    traffic = [
        "--steps",
        slow_steps,
        "--rate",
        2,
        "--requests",
        200,
        "--input-tokens",
        600,
        "--output-tokens",
        60,
    ]
    traffic += ["--ttft-limit", 4000, "--tpot-limit", 350]
    plan = json.loads(run("baton", "plan", "--json", *traffic).stdout)
    separate = plan["layouts"][0]
    assert plan["best"] == separate["layout"] == "separate"
    # 200 requests of 660 tokens arrive in about 100 s.
    assert separate["cost_per_million_tokens"] == pytest.approx(separate["gpus"] * 2.5 / 36 / 0.132, rel=0.15)

    def attainment(prefill, decode):
        return replay(*traffic, "--prefill", prefill, "--decode", decode)["goodput"]["fraction"]

    prefill, decode = separate["prefill"], separate["decode"]
    assert (
        attainment(prefill, decode)
        >= 0.99
        > max(attainment(prefill - 1, decode), attainment(prefill, decode - 1))
    )

    light = run(
        "baton", "plan", "--rate", 1, "--requests", 50, "--ttft-limit", 1000, "--tpot-limit", 50
    ).stdout
    assert light.startswith("Simulated: ") and "Both roles on each GPU are the better buy" in light
    hopeless = run(
        "baton", "plan", "--rate", 1, "--requests", 5, "--ttft-limit", 1000, "--tpot-limit", 0.5, check=False
    )
    assert hopeless.returncode != 0 and "raise --ttft-limit or --tpot-limit" in hopeless.stderr


@pytest.mark.parametrize("start_up_s", [7, 60])
def test_pools_follow_a_shift_from_long_prompts_to_long_answers_without_flapping(tmp_path, start_up_s):
    steps = write_steps(
        tmp_path / "steps",
        lambda _, tokens: 20 + tokens * 4,
        lambda batch, tokens: 300 + batch * (12 + tokens / 100),
    )
    traffic = [
        "--rate",
        6,
        "--requests",
        24000,
        "--input-tokens",
        100,
        "--output-tokens",
        20,
        "--length-spread",
        0.5,
    ]
    cluster = ["--steps", steps, "--prefill", 4, "--decode", 4, "--decode-cache-tokens", 25000]
    targets = ["--autoscale", "--start-up", start_up_s, "--backlog-target", 10, "--inter-token-target", 5000]
    report = replay(*traffic, *cluster, *targets, "--swap-lengths-at", 1500)

    def settled_size(pool, start_s, end_s):
        changes = [each for each in report["scaling"] if each["pool"] == pool and each["time_s"] < end_s]
        assert all(each["time_s"] < start_s for each in changes), changes
        return changes[-1]["to"] if changes else 4

    assert settled_size("prefill", 3000, 4000) < settled_size("prefill", 1000, 1500)
    assert settled_size("decode", 3000, 4000) > settled_size("decode", 1000, 1500)
