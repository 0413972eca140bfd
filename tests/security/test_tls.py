"""TLS on the front ends, the cluster secret, and what a process refuses to start with."""

import contextlib
import shutil
import ssl
import subprocess
from pathlib import Path

import grpc
import httpx
import pytest

from tests.e2e.harness import DEADLINE_S, ROOT, free_address, run, wait_until

OLD_SECRET, NEW_SECRET = "o" * 32, "n" * 32
KEY = "key-0123456789abcdef"


def test_both_front_ends_speak_tls_and_follow_a_new_certificate(make_cluster, model, certificates, tmp_path):
    served = [tmp_path / "tls.crt", tmp_path / "tls.key"]

    def install(pair):
        for source, target in zip(pair, served, strict=True):
            target.write_bytes(b"\xef\xbb\xbf\r\n" + source.read_bytes().replace(b"\n", b"\r\n"))

    def streams_by_grpc(pair):
        arguments = ["--router", router.grpc, "--tls-ca-file", pair[0], "--max-tokens", 2, "hello"]
        return run("baton", "generate", *arguments, check=False).returncode == 0

    def streams_by_http(pair):
        trust = ssl.create_default_context(cafile=pair[0])
        body = {"prompt": "hello", "max_tokens": 50, "stream": True}
        try:
            reply = httpx.post(
                f"https://{router.http}/v1/completions", json=body, verify=trust, timeout=DEADLINE_S
            )
        except httpx.ConnectError:
            return False
        return reply.text.endswith("data: [DONE]\n\n")

    first, second = certificates
    install(first)
    cluster = make_cluster(model).serve("--tls-certificate-file", served[0], "--tls-key-file", served[1])
    router = cluster.router
    assert streams_by_grpc(first) and streams_by_http(first)
    assert not streams_by_grpc(second) and not streams_by_http(second)
    # Another spelling of the address; localhost might also mean ::1, where nothing listens.
    by_name = ["--router", router.grpc.replace("127.0.0.1", "127.1"), "--tls-ca-file", first[0]]
    assert "for another host" in run("baton", "status", *by_name, check=False).stderr
    assert all(streams_by_http(first) for _ in range(30))
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{router.url}/health")
    trust = ssl.create_default_context(cafile=first[0])
    assert (
        httpx.post(f"https://{router.http}/tokenize", content=bytes(17 << 20), verify=trust).status_code
        == 413
    )

    install((second[0], first[1]))
    wait_until(lambda: "another certificate" in router.log(), "the complaint")
    assert streams_by_http(first)
    install(second)
    wait_until(lambda: streams_by_http(second), "the new certificate")
    assert streams_by_grpc(second) and not streams_by_grpc(first)


def test_serve_with_a_key_leaves_no_way_round_its_router(make_cluster, model):
    cluster = make_cluster(model).serve(env={"BATON_ADMIN_KEY": KEY}, key=KEY)
    pools = {worker.role: [worker.address] for worker in cluster.client.workers()}
    second = cluster.start_router(**pools)
    cluster.wait_until(lambda: is_turned_away(second), "the workers to refuse another router")


@pytest.fixture(scope="module")
def guarded(make_module_cluster, model, tmp_path_factory):
    """Two workers that share a secret file, and no router yet."""
    cluster = make_module_cluster(model)
    cluster.secret_file = tmp_path_factory.mktemp("secret") / "secret"
    cluster.secret_file.write_text(f"\ufeff\r\n{OLD_SECRET}\r\n")
    for role in ("prefill", "decode"):
        cluster.start_worker(role, "--cluster-secret-file", cluster.secret_file)
    cluster.wait_until(
        lambda: all("listening on" in worker.log() for worker in cluster.workers), "the workers"
    )
    return cluster


def is_turned_away(router):
    try:
        return all("cluster secret" in worker.detail for worker in router.client.workers())
    except grpc.RpcError:
        return False


def test_a_worker_serves_only_health_without_the_secret(guarded):
    if not shutil.which("grpcurl"):
        pytest.skip("grpcurl is not installed")
    address = guarded.workers[0].address
    with (
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as plain,
        pytest.raises(grpc.RpcError),
    ):
        plain.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=DEADLINE_S)

    def call(schema, method):
        command = [
            "grpcurl",
            "-insecure",
            "-import-path",
            ROOT / "proto",
            "-proto",
            schema,
            "-d",
            "{}",
            address,
            method,
        ]
        result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S, check=False)
        return result.stdout + result.stderr

    assert "SERVING" in call("grpc/health/v1/health.proto", "grpc.health.v1.Health/Check")
    assert "Unauthenticated" in call("baton/worker/v1/worker.proto", "baton.worker.v1.Worker/Session")


@pytest.mark.parametrize("env", [{}, {"BATON_CLUSTER_SECRET": NEW_SECRET}])
def test_a_router_with_no_secret_or_another_is_told_why_it_has_no_workers(guarded, env):
    router = guarded.start_router(env=env)
    guarded.wait_until(lambda: is_turned_away(router), "the reason")
    router.kill()


def test_the_secret_rotates_without_a_restart(guarded):
    def rotate(text):
        counts = [process.log().count("reloaded") for process in running]
        guarded.secret_file.write_text(text)
        for process, count in zip(running, counts, strict=True):
            wait_until(lambda at=process, seen=count: at.log().count("reloaded") > seen, "the reload")

    router = guarded.start_router("--cluster-secret-file", guarded.secret_file)
    running = [*guarded.workers, router]
    guarded.wait_ready()
    rotate(f"{NEW_SECRET}\n{OLD_SECRET}\n")
    both = [
        guarded.start_router(env={"BATON_CLUSTER_SECRET": secret})
        for secret in (NEW_SECRET, f"{OLD_SECRET} {NEW_SECRET}")
    ]
    guarded.wait_ready()
    rotate(NEW_SECRET)
    assert len(router.client.generate(prompt="a" * 100, max_tokens=3, ignore_eos=True).token_ids) == 3

    both[1].kill()
    both[1].start()
    guarded.wait_until(lambda: is_turned_away(both[1]), "the old secret to be refused")


@pytest.mark.parametrize(
    ("arguments", "files", "complaint"),
    [
        (["--grpc", "0.0.0.0:0"], {}, "--allow-unauthenticated"),
        (["--http", "[::]:0"], {}, "--allow-unauthenticated"),
        (["--drain-timeout", "-1"], {}, "--drain-timeout is -1"),
        (["--drain-timeout", "1e18"], {}, "--drain-timeout is 1e+18"),
        (["--failover-wait", "-1"], {}, "--failover-wait is -1"),
        ([], {"--api-keys-file": "alice short"}, "line 1: a key is 16 to 512"),
        ([], {"--api-keys-file": "alice " + "k" * 513}, "line 1: a key is 16 to 512"),
        (["--api-keys-file", "/dev/zero"], {}, "limit of 4194304 bytes"),
        ([], {"--api-keys-file": f"\nalice {KEY} max-concurrent=0"}, "line 2: only admin"),
        ([], {"--api-keys-file": f"alice {KEY}\nbob {KEY}"}, "given twice"),
        ([], {"--api-keys-file": f"alice {KEY}".encode("utf-16")}, "save it as UTF-8"),
        ([], {"--cluster-secret-file": "\n"}, "at least 32"),
        ([], {"--tls-key-file": ""}, "go together"),
        ([], {"--tls-key-file": "", "--tls-certificate-file": "text"}, "no PEM certificate"),
    ],
)
def test_a_router_refuses_to_start_unsafely(model, tmp_path, arguments, files, complaint):
    for flag, content in files.items():
        (tmp_path / flag).write_bytes(content if isinstance(content, bytes) else content.encode())
        arguments = [*arguments, flag, tmp_path / flag]
    nobody = free_address()
    base = [
        "--model",
        model,
        "--prefill",
        nobody,
        "--decode",
        nobody,
        "--grpc",
        "127.0.0.1:0",
        "--http",
        "127.0.0.1:0",
    ]
    result = run("baton-router", *base, *arguments, check=False)
    assert result.returncode == 1
    assert complaint in result.stderr
    assert KEY not in result.stderr


def test_a_worker_refuses_to_listen_beyond_loopback_without_the_secret(model):
    result = run(
        "baton-decode", "--model", model, "--listen", "0.0.0.0:0", env={"BATON_API_KEY": KEY}, check=False
    )
    assert result.returncode == 1
    assert "--cluster-secret-file" in result.stderr


def test_by_default_a_worker_listens_on_one_loopback_port(guarded):
    rows = [
        row.split()
        for table in ("tcp", "tcp6")
        if (path := Path("/proc/net", table)).exists()
        for row in path.read_text().splitlines()[1:]
    ]
    listeners = {f"socket:[{row[9]}]": row[1] for row in rows if row[3] == "0A"}
    for worker in guarded.workers:
        held = set()
        for link in Path(f"/proc/{worker.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                held.add(str(link.readlink()))
        (address,) = [listeners[name] for name in held & listeners.keys()]
        assert address.endswith(f"0100007F:{int(worker.address.split(':')[1]):04X}")
