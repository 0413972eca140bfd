"""Each failure names its cause, and leaves nothing behind."""

import resource
import shutil
import signal
import subprocess

import pytest

from tests.e2e.harness import BIN, Process, environment, wait_until
from tests.quantize.support import quantize, write_text
from tests.support.checkpoints import write_checkpoint
from tests.support.quantized import write_quantized


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text") / "text", 1024)


@pytest.fixture
def room(tmp_path):
    """A folder for the output, which must end empty."""
    (tmp_path / "room").mkdir()
    yield tmp_path / "room"
    assert not list((tmp_path / "room").iterdir())


def refusal(*arguments, **options):
    result = quantize(*arguments, check=False, **options)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "has 0 tokens"),
        (b"x" * 511, "at least 512"),
        (b"caf\xe9" * 200, "UTF-8"),
        (None, "No such file"),
    ],
    ids=["empty", "short", "latin-1", "missing"],
)
def test_bad_text(model, room, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert cause in refusal(model, room / "out", "--text", tmp_path / "text")


def test_less_text_than_asked_for_is_a_warning(model, text, tmp_path):
    log = quantize(model, f"{tmp_path}/new/out/", "--text", text, "--tokens", 4096).stderr
    assert "only 1024 of the 4096 tokens" in log
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out"]


@pytest.mark.parametrize(("width", "wanted"), [(192, 16384), (3072, 18432)])
def test_a_wider_model_wants_more_text(tmp_path, text, width, wanted):
    model = write_checkpoint(tmp_path / "model", num_hidden_layers=1, intermediate_size=width)
    log = quantize(model, tmp_path / "out", "--text", text, "--tokens", 0).stderr
    assert f"only 1024 of the {wanted} tokens" in log


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--tokens", 100], "--tokens is 100, but must be from 512"),
        (["--group-size", 128], "rows of 192 weights"),
        (["--output", ""], "--output DIR"),
    ],
)
def test_bad_options(model, room, arguments, cause):
    assert cause in refusal(model, room / "out", *arguments)


def test_an_existing_output_is_left_alone(model):
    before = {path: path.read_bytes() for path in model.iterdir()}
    assert "already exists" in refusal(model, model)
    assert before == {path: path.read_bytes() for path in model.iterdir()}


def test_an_unwritable_output_is_refused_before_any_work(model, text):
    message = refusal(model, text / "out")
    assert "cannot create" in message
    assert "sampling" not in message


def test_a_quantised_model(tmp_path, room):
    write_quantized(tmp_path / "model", "awq")
    assert "already quantised" in refusal(tmp_path / "model", room / "out")


@pytest.mark.parametrize("name", ["mlp.gate", "self_attn.o_proj", "mlp.experts.5.down_proj"])
def test_weights_that_are_not_finite(tmp_path, text, room, name):
    def spoil(tensors):
        tensors[f"model.layers.1.{name}.weight"][3, 4] = float("nan")

    model = write_checkpoint(tmp_path / "model", "qwen3_moe", edit=spoil)
    assert "infinite or NaN" in refusal(model, room / "out", "--text", text)


def test_a_write_that_fails_midway(model, text, room):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (110_000, 110_000))  # a layer fits, the embeddings do not

    message = refusal(model, room / "out", "--text", text, preexec_fn=limit)
    assert "layer 2 of 2" in message
    assert "cannot write" in message


def test_a_disk_that_is_too_small_is_refused_before_any_work(model, room):
    """The small disk exists only in a mount namespace of the test's own."""
    script = 'mount -t tmpfs -o size=64k tmpfs "$0" && exec "$@"'
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, room]
    if (
        not shutil.which("unshare")
        or subprocess.run([*inside, "true"], capture_output=True, check=False).returncode
    ):
        pytest.skip("cannot mount a tmpfs")
    command = [*inside, BIN / "baton", "quantize", "--model", model, "--output", room / "out"]
    result = subprocess.run(
        command, env=environment(), capture_output=True, text=True, timeout=60, check=False
    )
    assert result.returncode == 1
    assert "0.1 MB free" in result.stderr
    assert "sampling" not in result.stderr


@pytest.mark.parametrize(("number", "moment"), [(signal.SIGINT, "layer 1 of"), (signal.SIGTERM, "sampling")])
def test_an_interruption(tmp_path, room, number, moment):
    model = write_checkpoint(tmp_path / "model", num_hidden_layers=64)
    source = [] if moment == "sampling" else ["--text", write_text(tmp_path / "text", 8192)]
    command = [BIN / "baton", "quantize", "--model", model, "--output", room / "out", *source]
    process = Process(command, tmp_path / "log")
    try:
        wait_until(lambda: moment in process.log() or not process.running, moment)
        assert not (room / "out").exists()
    finally:
        process.signal(number)
    assert process.wait() == 1
    assert "interrupted; no checkpoint was written" in process.log()
