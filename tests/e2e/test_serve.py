"""`baton serve`: what it starts, and that nothing outlives it."""

import json
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.e2e.harness import DEADLINE_S, free_address, run, wait_until
from tests.support.checkpoints import write_checkpoint

SEPARATE = ["--prefill", "1", "--decode", "1"]
REQUEST = {"prompt": "a" * 200, "max_tokens": 4, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), "llama", tokenizer=True)


def running_processes():
    """The name, parent and pid of every process that has not ended."""
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            head, _, tail = stat.read_text().rpartition(") ")
        except OSError:
            continue
        state, parent = tail.split()[:2]
        if state != "Z":
            yield head.partition("(")[2], int(parent), int(stat.parent.name)


def children(process):
    return {pid: name for name, parent, pid in running_processes() if parent == process.pid}


def any_running(pids):
    return any(pid in pids for _, _, pid in running_processes())


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize("kind", ["chat", "base", "no tokenizer"])
def test_the_ready_line_has_requests_that_work_when_pasted(make_cluster, tmp_path, kind):
    model = write_checkpoint(tmp_path, "llama", tokenizer=None if kind == "no tokenizer" else True)
    if kind == "base":
        (model / "tokenizer_config.json").write_text("{}")
        (model / "chat_template.jinja").unlink(missing_ok=True)
    serve = make_cluster(model).serve(env={"BATON_API_KEY": "k" * 20}).router
    generate, curl = serve.log().split("Try:\n\n")[1].split("\n\n")[:2]
    outputs = [
        subprocess.run(
            ["sh", "-c", line], env=serve.env, capture_output=True, timeout=DEADLINE_S, check=True
        ).stdout
        for line in (generate, curl)
    ]
    assert ("--chat" in generate) == (kind == "chat")
    assert json.loads(outputs[1])["usage"]["completion_tokens"] > 0


def test_options_reach_the_processes_that_take_them(make_cluster, tiny):
    options = ["--decode=2", "--decode-weights", "bf16", "--kv", "bf16", "--max-context", "512"]
    cluster = make_cluster(tiny).serve(*options, "--served-model-name", "a name")
    workers = sorted((worker.role, worker.weights, worker.kv) for worker in cluster.client.workers())
    assert workers == [("decode", "bf16", "bf16")] * 2 + [("prefill", "fp8", "bf16")]
    model = cluster.client.call("GetModel")
    assert (model.name, model.max_context) == ("a name", 512)


def test_a_combined_worker_fills_both_pools(make_cluster, tiny):
    cluster = make_cluster(tiny).serve("--combined", "1")
    assert sorted(children(cluster.router).values()) == ["baton", "baton-router"]
    assert len(cluster.client.generate(**REQUEST).token_ids) == 4


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name
)
def test_no_process_outlives_it(make_cluster, tiny, number):
    serve = make_cluster(tiny).serve(*SEPARATE).router
    started = children(serve)
    assert sorted(started.values()) == ["baton-decode", "baton-prefill", "baton-router"]
    serve.signal(number)
    assert serve.wait() == (-number if number == signal.SIGKILL else 0)
    wait_until(lambda: not any_running(started), "the children to end")


def test_ctrl_c_lets_a_running_stream_finish(make_cluster, tiny):
    serve = make_cluster(tiny).serve().router
    stream = serve.client.stream(**REQUEST | {"max_tokens": 2000})
    first = next(stream)
    serve.signal(signal.SIGINT)
    assert len(first.token_ids) + sum(len(piece.token_ids) for piece in stream) == 2000
    assert serve.wait() == 0


@pytest.mark.parametrize("program", ["baton-prefill", "baton-decode"])
def test_a_worker_that_dies_is_started_again(make_cluster, tiny, program):
    cluster = make_cluster(tiny).serve(*SEPARATE)
    (pid,) = (pid for pid, name in children(cluster.router).items() if name == program)
    os.kill(pid, signal.SIGKILL)
    cluster.wait_until(lambda: "starting it again" in cluster.router.log(), "the restart")
    cluster.wait_until(lambda: cluster.router.log().count("ready for requests") == 2, "the router to see it")
    assert len(cluster.client.generate(**REQUEST).token_ids) == 4


def test_a_port_in_use_ends_it_with_the_cause(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = run(
            "baton", "serve", "--model", tiny, "--grpc", free_address(), "--http", address, check=False
        )
    assert result.returncode == 1
    assert address in result.stderr
    assert "the router exited" in result.stderr
    assert "ready" not in result.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--kv", "3bit"], "--kv takes"),
        (["--decode", "100"], "at most 64 workers"),
        (["--model", "/no/such/folder"], "/no/such/folder"),
        (["--model", ""], "--model is empty"),
        (["--api-keys-file="], "--api-keys-file is empty"),
        (["--max-batch", "99999"], "--max-batch is"),
    ],
)
def test_a_bad_option_ends_it_with_the_cause(tiny, options, message):
    addresses = ["--grpc", free_address(), "--http", free_address()]
    result = run("baton", "serve", "--model", tiny, *addresses, *options, check=False)
    assert result.returncode == 1
    assert message in result.stderr
