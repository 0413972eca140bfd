"""Folders that are damaged, mismatched or merely saved differently."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest

from tests.e2e.harness import run
from tests.support.checkpoints import write_checkpoint

UP = "model.layers.1.mlp.up_proj.weight"


def refusal(folder):
    result = run("baton", "pull", folder, check=False)
    assert result.returncode == 1
    return result.stderr


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


def with_entry(**fields):
    def change(content):
        (length,) = struct.unpack_from("<Q", content)
        header = json.loads(content[8 : 8 + length])
        header[UP] |= fields
        text = json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text + content[8 + length :]

    return change


FILE_FAULTS = {
    "last byte lost": (lambda content: content[:-1], "is truncated"),
    "cut in the header": (lambda content: content[:100], "is truncated"),
    "empty": (lambda content: b"", "is truncated"),
    "web page": (lambda content: b"<!DOCTYPE html><title>Sign in</title>", "no safetensors file"),
    "LFS pointer": (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "bad header": (lambda content: content[:8] + b"[" + content[9:], "damaged header"),
    "shape too large": (with_entry(shape=[1 << 62, 1 << 62]), UP),
    "negative offset": (with_entry(data_offsets=[-49152, 0]), UP),
    "overlap": (with_entry(data_offsets=[2, 49154]), "the same bytes"),
    "one name twice": (lambda content: content.replace(b"1.mlp.up", b"0.mlp.up", 1), "damaged header"),
    "transposed": (with_entry(shape=[128, 192]), "192 x 128"),
    "integers": (with_entry(dtype="I16"), "is I16"),
}


@pytest.mark.parametrize(("change", "cause"), FILE_FAULTS.values(), ids=FILE_FAULTS)
def test_a_damaged_file_is_explained(tmp_path, change, cause):
    folder = write_checkpoint(tmp_path, tokenizer=None)
    rewrite(folder / "model.safetensors", change)
    assert cause in refusal(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "model.safetensors.index.json", "tokenizer.json"])
def test_json_that_would_fill_the_memory_is_refused(tmp_path, file):
    folder = write_checkpoint(tmp_path, shards=2)
    text = b'{"a": [' + b"{}," * 1100000 + b"{}]}"
    (folder / file).write_bytes(struct.pack("<Q", len(text)) + text if file == "model.safetensors" else text)
    result = run("baton", "eval", "--model", folder, "--text", __file__, check=False)
    assert result.returncode == 1 and "limit of 2097152 values" in result.stderr


@pytest.mark.parametrize("name", [UP, "lm_head.weight", "model.layers.0.self_attn.k_proj.bias"])
def test_a_missing_tensor_is_named(tmp_path, name):
    folder = write_checkpoint(tmp_path, "qwen2", edit=lambda tensors: tensors.pop(name))
    assert f"lacks the tensor {name}" in refusal(folder)


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_proj.bias", f"{UP}_scale", "lm_head.bias"])
def test_a_tensor_that_would_be_ignored_is_refused(tmp_path, name):
    folder = write_checkpoint(tmp_path, edit=lambda tensors: tensors.update({name: np.ones(256)}))
    assert f"has the tensor {name}" in refusal(folder)


def test_llama_2s_stored_frequencies_are_ignored(tmp_path):
    stored = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(32)}
    run("baton", "pull", write_checkpoint(tmp_path, edit=lambda tensors: tensors.update(stored)))


@pytest.mark.parametrize("file", ["config.json", "model-00002-of-00002.safetensors"])
def test_a_missing_file_is_named(tmp_path, file):
    (write_checkpoint(tmp_path, shards=2) / file).unlink()
    assert f"{file} is missing" in refusal(tmp_path)


def test_a_file_in_place_of_a_folder_is_explained(tmp_path):
    assert "name the folder" in refusal(write_checkpoint(tmp_path) / "model.safetensors")


def test_the_same_content_pairs_however_it_was_saved(tmp_path, make_cluster):
    resaved = write_checkpoint(tmp_path / "resaved", shards=3, transformers_version="9.9")
    for path in resaved.glob("*.json"):
        rewrite(path, lambda content: b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"))
    cluster = make_cluster(write_checkpoint(tmp_path / "plain"))
    cluster.start_worker("prefill")
    cluster.start_worker("decode", "--model", resaved)
    cluster.start_router()
    answer = cluster.wait_ready().client.generate(prompt="x" * 200, max_tokens=3, ignore_eos=True)
    assert len(answer.token_ids) == 3


def test_a_tokenizer_that_a_router_would_refuse_is_refused(tmp_path: Path) -> None:
    rewrite(write_checkpoint(tmp_path, tokenizer=True) / "tokenizer.json", lambda content: content[:-99])
    assert "tokenizer.json" in refusal(tmp_path)
