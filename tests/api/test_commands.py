"""`baton generate`, `baton chat` and `baton bench serve`."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import grpc
import pytest

from tests.api.support import busy, start_parrot
from tests.e2e.harness import BIN, DEADLINE_S, Cluster, environment, free_address, run, wait_until
from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="module")
def ids_only(make_module_cluster, tmp_path_factory):
    return start_parrot(
        make_module_cluster(write_checkpoint(tmp_path_factory.mktemp("model"), tokenizer=None))
    )


def generate(cluster, *arguments, **options):
    return run("baton", "generate", "--router", cluster.router.grpc, "--seed", 0, *arguments, **options)


def test_generate_prints_only_the_continuation(parrot):
    assert generate(parrot, "--max-tokens", 7, "é-").stdout == "é-é-\ufffd"
    assert generate(parrot, "--max-tokens", 3, "-", input="from a pipe").stdout == "fro"
    assert generate(parrot, "--chat", "Hi").stdout == "user\nHi"


def test_generate_names_what_is_wrong(parrot):
    for arguments, words in [(["--temperature", 3, "a"], "temperature"), ([""], "empty"), ([], "prompt")]:
        result = generate(parrot, *arguments, check=False)
        assert (result.returncode, result.stdout) == (1, "") and words in result.stderr
    assert "--grpc" in run("baton", "generate", "--router", parrot.router.http, "a", check=False).stderr
    assert "NUL" in generate(parrot, "-", input="a\0b", check=False).stderr
    address = free_address()
    assert address in run("baton", "generate", "--router", address, "a", check=False).stderr


def test_a_call_that_the_server_cancels_is_a_failure() -> None:
    def cancel(_request: bytes, context: grpc.ServicerContext) -> None:
        context.abort(grpc.StatusCode.CANCELLED, "the gateway gave up")

    server, address = grpc.server(ThreadPoolExecutor(1)), free_address()
    methods = {"Generate": grpc.unary_stream_rpc_method_handler(cancel)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("baton.v1.Inference", methods)])
    server.add_insecure_port(address)
    server.start()
    result = run("baton", "generate", "--router", address, "a", check=False)
    server.stop(None).wait()
    assert result.returncode == 1 and "the gateway gave up" in result.stderr


@pytest.mark.parametrize("words", [["status", "--json"], ["bench", "serve", "--output-tokens=2"], ["chat"]])
def test_output_that_cannot_be_written_is_a_failure(parrot: Cluster, words: list[str]) -> None:
    command = [BIN / "baton", *words, "--router", parrot.router.grpc]
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(
            command, input=b"Hi", stdout=full, stderr=subprocess.PIPE, env=environment(), timeout=DEADLINE_S
        )
    assert result.returncode == 1 and b"standard output" in result.stderr


def test_a_model_without_a_tokenizer_takes_and_gives_ids(ids_only):
    assert generate(ids_only, "--token-ids", "--max-tokens", 3, "7, 8").stdout == "7 8 7\n"
    assert "no tokenizer" in generate(ids_only, "text", check=False).stderr
    assert "no chat template" in run("baton", "chat", "--router", ids_only.router.grpc, check=False).stderr


def test_chat_keeps_the_conversation_until_it_is_cleared(parrot):
    lines = "one\r\n\ntwo\n/clear\nthree\\\nfour\n/exit\nfive\n"
    result = run("baton", "chat", "--router", parrot.router.grpc, "--seed", 6, input=lines)
    assert result.stdout == "one\none\nthree\nfour\n"
    assert result.stderr.count("TTFT") == 3 and "tokens/s" in result.stderr


def test_chat_reads_a_script_however_it_was_saved(parrot: Cluster) -> None:
    lines = "\ufeffone\r\n \t\r\n/clear \r\nt\rw\0o\r\n /exit\r\nthree\r\n"
    assert (
        run("baton", "chat", "--router", parrot.router.grpc, "--seed", 6, input=lines).stdout == "one\ntwo\n"
    )


def bench_command(cluster, over_http):
    target = (
        ["--url", cluster.router.url, "--vocabulary", "259"]
        if over_http
        else ["--router", cluster.router.grpc]
    )
    return ["bench", "serve", "--json", *target]


def bench(cluster, *arguments, over_http=False):
    return json.loads(run("baton", *bench_command(cluster, over_http), *arguments).stdout)


@pytest.mark.parametrize("over_http", [False, True])
def test_bench_counts_every_token(ids_only, over_http):
    lengths = ["--input-tokens", 70, "--output-tokens", 30]
    report = bench(ids_only, "--concurrency", 20, "--requests", 50, *lengths, over_http=over_http)
    assert [report[key] for key in ("completed", "failed", "input_tokens", "output_tokens")] == [
        50,
        0,
        3500,
        1500,
    ]
    assert 0 < report["ttft_ms"]["p50"] <= report["ttft_ms"]["p99"] <= report["latency_ms"]["max"]


def test_bench_sends_long_prompts_whole_over_http(parrot):
    report = bench(parrot, "--input-tokens", 6000, "--output-tokens", 2, "--requests", 20, over_http=True)
    assert (report["completed"], report["input_tokens"]) == (20, 20 * 6000)


def test_bench_keeps_to_the_rate_and_judges_goodput(ids_only):
    arrivals = ["--rate", 200, "--requests", 60, "--output-tokens", 3]
    report = bench(ids_only, *arrivals, "--ttft-limit", 1e6, "--tpot-limit", 1e6)
    assert report["duration_s"] > 0.15 and report["goodput"]["fraction"] == 1
    assert bench(ids_only, *arrivals, "--ttft-limit", 1e-3)["goodput"]["fraction"] == 0


def test_bench_flags_a_regression(ids_only, tmp_path):
    saved = tmp_path / "saved.json"
    for speed, code in [(1e-3, 0), (1e12, 1)]:
        saved.write_text(json.dumps({"output_tokens_per_s": speed}))
        result = run(
            "baton",
            "bench",
            "serve",
            "--router",
            ids_only.router.grpc,
            "--output-tokens",
            2,
            "--baseline",
            saved,
            check=False,
        )
        assert result.returncode == code and "Time to first token" in result.stdout


def test_bench_sweeps_and_compares_each_concurrency(ids_only, tmp_path):
    sweep = ["--sweep", "1,8", "--output-tokens", 3]
    report = bench(ids_only, *sweep)
    assert [(each["concurrency"], each["completed"]) for each in report["runs"]] == [(1, 16), (8, 32)]
    command = ["bench", "serve", "--router", ids_only.router.grpc, *sweep, "--baseline", tmp_path / "saved"]
    for concurrency, speed, words in [(8, 1e-3, ""), (8, 1e12, "1 figures"), (2, 1, "no figure")]:
        saved = {"runs": [{"concurrency": concurrency, "output_tokens_per_s": speed}]}
        (tmp_path / "saved").write_text(f"\ufeff{json.dumps(saved)}\r\n\r\n")
        result = run("baton", *command, check=False)
        assert result.returncode == bool(words) and words in result.stderr and "STREAMS" in result.stdout


def test_bench_finds_the_highest_speed_of_a_trace(make_cluster, byte_model, tmp_path):
    """The tenant may have one request open, so the search ends where two begin to overlap."""
    key = "key-0123456789abcdef"
    (tmp_path / "keys").write_text(f"one {key} max-concurrent=1 admin")
    cluster = start_parrot(
        make_cluster(byte_model), "--api-keys-file", tmp_path / "keys", step_us=100000, key=key
    )
    rows = [{"timestamp": time_ms, "input_length": 5, "output_length": 3} for time_ms in (0, 400)]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    search = ["--find-goodput", "--trace", tmp_path / "trace", "--ttft-limit", 1e6, "--no-warm-up"]
    report = json.loads(
        run("baton", *bench_command(cluster, False), *search, env={"BATON_API_KEY": key}).stdout
    )
    best = max(each["speed"] for each in report["runs"] if not each["failed"])
    assert best < min(each["speed"] for each in report["runs"] if each["failed"]) <= 1.05 * best
    assert report["sustained_requests_per_s"] == pytest.approx(best / 0.4, rel=1e-3)


def test_bench_starts_a_trace_where_it_is_told(ids_only, tmp_path):
    rows = [(0, 5), (3_600_000, 6), (3_600_010, 7)]
    lines = [json.dumps({"timestamp": ms, "input_length": size, "output_length": 2}) for ms, size in rows]
    (tmp_path / "trace").write_text("\n".join(lines))
    trace = ["--trace", tmp_path / "trace", "--trace-start"]
    assert bench(ids_only, *trace, 1)["input_tokens"] == 13
    assert (
        "below the 3 requests" in run("baton", *bench_command(ids_only, False), *trace, 3, check=False).stderr
    )


def test_bench_reports_what_it_has_at_the_time_limit(ids_only, tmp_path):
    short = ["--requests", 10, "--output-tokens", 2, "--time-limit", 1e-6, "--save", tmp_path / "saved"]
    for series in (["--sweep", "1,8"], ["--find-goodput", "--rate", 1000, "--ttft-limit", 1e6]):
        report = bench(ids_only, *short, *series)
        assert report["cut_short"] and len(report["runs"]) == 1
        assert report == json.loads((tmp_path / "saved").read_text())
    assert report["sustained_requests_per_s"] > 0 and "missed_requests_per_s" not in report


@pytest.mark.parametrize("over_http", [False, True])
def test_bench_abandons_and_saves_each_run_that_has_missed(make_cluster, byte_model, tmp_path, over_http):
    """No answer could end in the test's time."""
    cluster = start_parrot(make_cluster(byte_model), step_us=20000)
    search = ["--find-goodput", "--rate", 1000, "--search-step", 1.25, "--ttft-limit", 1e-3]
    load = ["--requests", 3, "--output-tokens", 99999, "--save", tmp_path / "saved"]
    assert (
        "raise them" in run("baton", *bench_command(cluster, over_http), *search, *load, check=False).stderr
    )
    runs = json.loads((tmp_path / "saved").read_text())["runs"]
    assert [each["rate"] for each in runs[:3]] == [1000, 800, 640]
    assert all(each["abandoned"] and not each["failed"] for each in runs)
    wait_until(lambda: not busy(cluster), "the server to drop the requests")


def test_bench_saves_through_a_link(ids_only: Cluster, tmp_path: Path) -> None:
    (tmp_path / "saved").write_text("old")
    (tmp_path / "link").symlink_to("saved")
    report = bench(ids_only, "--output-tokens", 2, "--save", tmp_path / "link")
    assert json.loads((tmp_path / "saved").read_text()) == report
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "saved"]


@pytest.mark.parametrize("name", ["pipe", ".", "pipe/saved"])
def test_bench_refuses_a_bad_place_to_save_before_it_runs(tmp_path: Path, name: str) -> None:
    os.mkfifo(tmp_path / "pipe")
    result = run(
        "baton", "bench", "serve", "--router", free_address(), "--save", tmp_path / name, check=False
    )
    assert result.returncode == 1 and str(tmp_path) in result.stderr
    assert (tmp_path / "pipe").is_fifo()


def test_saved_sweeps_are_plotted(ids_only, tmp_path):
    bench(ids_only, "--sweep", "1,4,8", "--output-tokens", 30, "--save", tmp_path / "sweep")
    plot = [sys.executable, Path(__file__).parents[2] / "docs/plot_sweeps.py"]
    svg = subprocess.check_output([*plot, f"A & B={tmp_path}/sweep", f"C={tmp_path}/sweep"])
    drawing = ElementTree.fromstring(svg)
    assert [len(line.attrib["points"].split()) for line in drawing.findall("{*}polyline")] == [3, 3]
    assert "A & B" in drawing.itertext()
    bench(ids_only, "--output-tokens", 3, "--save", tmp_path / "single")
    result = subprocess.run([*plot, f"A={tmp_path}/single"], capture_output=True, text=True)
    assert result.returncode and "--sweep" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--sweep", "1,,2"], "such as 1,8,64"),
        (["--sweep", "1", "--concurrency", 2], "leave out --concurrency"),
        (["--find-goodput", "--rate", 1000, "--ttft-limit", 1e-3, "--time-limit", 1e-6], "start lower"),
        (["--find-goodput", "--search-step", 1], "--search-step"),
        (["--ttft-limit", -1], "--ttft-limit is -1"),
        (["--url", f"http://{free_address()}", "--tls"], "plain HTTP"),
        (["--find-goodput", "--rate", 5], "needs --ttft-limit"),
        (["--find-goodput", "--rate", 1000, "--ttft-limit", 1e-3], "raise them"),
        (["--find-goodput", "--rate", 1000, "--ttft-limit", 1e6], "start higher"),
    ],
)
def test_bench_says_why_a_series_has_no_result(ids_only, arguments, words):
    command = [*bench_command(ids_only, False), "--requests", 10, "--output-tokens", 2, *arguments]
    result = run("baton", *command, check=False)
    assert result.returncode == 1 and words in result.stderr


@pytest.mark.parametrize("over_http", [False, True])
def test_bench_counts_a_cut_off_stream_as_a_failure(make_cluster, byte_model, over_http):
    cluster = start_parrot(make_cluster(byte_model), step_us=20000)
    command = [
        BIN / "baton",
        *bench_command(cluster, over_http),
        "--no-warm-up",
        "--requests=1",
        "--output-tokens=99999",
    ]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as generator:
        wait_until(lambda: busy(cluster), "the request to start")
        cluster.router.kill()
        report = json.loads(generator.communicate(timeout=DEADLINE_S)[0])
    assert (generator.returncode, report["failed"], report["output_tokens"]) == (1, 1, 0)
