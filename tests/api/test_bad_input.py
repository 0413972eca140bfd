"""Bad requests are refused by name, through both front ends, and the router goes on."""

import json
from http.client import HTTPConnection
from random import Random

import grpc
import pytest
import requests

from tests.api.support import MODEL_NAME, ask, post, tokenize
from tests.e2e.harness import DEADLINE_S, Cluster

CONTEXT = 131072
HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "now"}}

# Fields that spoil a good request, and words that the message must hold.
THROUGH_BOTH = [
    ({"prompt": ""}, ["prompt", "empty"]),
    ({"prompt": "x" * (CONTEXT + 1)}, ["prompt", str(CONTEXT)]),
    ({"prompt": "x" * CONTEXT, "max_tokens": None}, ["prompt fills", str(CONTEXT)]),
    ({"prompt": [5, 259]}, ["[1]", "258"]),
    ({"prompt": [-1]}, ["[0]", "258"]),
    ({"max_tokens": 0}, ["max_tokens", "1"]),
    ({"max_tokens": CONTEXT}, ["max_tokens", str(CONTEXT)]),
    ({"max_tokens": None, "min_tokens": CONTEXT}, ["min_tokens asks", str(CONTEXT)]),
    ({"min_tokens": 9}, ["min_tokens", "4"]),
    ({"temperature": -0.5}, ["temperature", "0 to 2"]),
    ({"top_p": 1.5}, ["top_p", "0 to 1"]),
    ({"top_k": -2}, ["top_k", "-1"]),
    ({"min_p": 2}, ["min_p", "0 to 1"]),
    ({"repetition_penalty": 0}, ["repetition_penalty", "0.01"]),
    ({"presence_penalty": 3}, ["presence_penalty", "-2 to 2"]),
    ({"frequency_penalty": -3}, ["frequency_penalty", "-2 to 2"]),
    ({"logit_bias": {"259": 1}}, ["logit_bias", "258"]),
    ({"logit_bias": {"5": 101}}, ["logit_bias", "100"]),
    ({"n": 0}, ["n must", "128"]),
    ({"n": 129}, ["n must", "128"]),
    ({"stop": ["x"] * 257}, ["stop", "256"]),
    ({"stop": ["x" * 3000] * 3}, ["stop", "8192"]),
    ({"stop_token_ids": [259]}, ["stop_token_ids", "258"]),
    ({"stop_token_ids": [5] * 49}, ["stop_token_ids", "48"]),
    ({"logprobs": True, "top_logprobs": 21}, ["top_logprobs", "20"]),
    ({"top_logprobs": 2}, ["top_logprobs", "logprobs"]),
    ({"priority": 101}, ["priority", "100"]),
    ({"cache_salt": "s" * 257}, ["cache_salt", "256"]),
    ({"prompt": "x" * 40000, "echo": True, "n": 128}, ["echo", "limit"]),
    ({"messages": HELLO}, ["prompt", "messages"]),
    ({"regex": "(unclosed"}, ["regex"]),
    ({"json_schema": "{"}, ["json_schema", "JSON"]),
    ({"json_schema": '{"type": "array", "uniqueItems": true}'}, ["json_schema", "uniqueItems"]),
    ({"prompt": None, "messages": HELLO, "tool_choice": "required"}, ["tool_choice", "tools"]),
    ({"prompt": None, "messages": HELLO, "tool_choice": "maybe"}, ["tool_choice", "auto"]),
    ({"prompt": None, "messages": [{"content": "Hi"}]}, ["messages[0]", "role"]),
]

HTTP_ONLY = [
    ({"prompt": 5}, ["prompt", "string"]),
    ({"prompt": []}, ["prompt", "empty"]),
    ({"prompt": ["a", 5]}, ["prompt[1]"]),
    ({"prompt": ["a"] * 2049}, ["prompt", "2048"]),
    ({"temperature": "hot"}, ["temperature", "number"]),
    ({"max_tokens": 1.5}, ["max_tokens", "integer"]),
    ({"seed": 2**63}, ["seed", str(2**63 - 1)]),
    ({"stream": "yes"}, ["stream", "true or false"]),
    ({"stop": [1]}, ["stop", "string"]),
    ({"logprobs": 21}, ["logprobs", "20"]),
    ({"logit_bias": {"05": 1}}, ["logit_bias", "ids"]),
    ({"suffix": "!"}, ["suffix", "not supported"]),
    ({"moderation": {"model": "any"}}, ["moderation", "not supported"]),
    ({"verbosity": "low"}, ["verbosity", "not supported"]),
    (
        {"prompt": None, "messages": [{"role": "assistant", "function_call": {}}]},
        ["messages[0].function_call"],
    ),
    ({"best_of": 2}, ["best_of", "not supported"]),
    ({"response_format": {"type": "yaml"}}, ["response_format.type"]),
    ({"response_format": {"type": "json_object"}, "regex": "a"}, ["regex", "response_format"]),
    ({"prompt": None, "messages": []}, ["messages"]),
    ({"prompt": None, "messages": "Hi"}, ["messages"]),
    (
        {"prompt": None, "messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        ["messages[0]", "image"],
    ),
    ({"prompt": None, "messages": [{"role": "user", "content": ["Hi"]}]}, ["content[0]", "an object"]),
    ({"prompt": None, "messages": HELLO, "tools": [5]}, ["tools[0]"]),
    (
        {"prompt": None, "messages": HELLO, "tools": [TOOL], "tool_choice": {"function": {"name": "then"}}},
        ["tool_choice", "must name"],
    ),
]


def spoiled(fields):
    return {"prompt": "Hello", "max_tokens": 4} | fields


def case_name(value):
    return str(value)[:40]


def refusal(response, status=400):
    assert response.status_code == status
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "code", "param"}
    return error


@pytest.mark.parametrize(("fields", "words"), THROUGH_BOTH + HTTP_ONLY, ids=case_name)
def test_http_names_the_field(parrot, fields, words):
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    response = requests.post(parrot.router.url + path, json={"stream": True} | spoiled(fields))
    assert all(word in refusal(response)["message"] for word in words), response.text


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        *THROUGH_BOTH,
        ({"temperature": "NaN"}, ["temperature"]),
        ({"logit_bias": {"5": "Infinity"}}, ["logit_bias"]),
    ],
    ids=case_name,
)
def test_grpc_names_the_field(parrot, fields, words):
    with pytest.raises(grpc.RpcError) as caught:
        ask(parrot, "grpc", **spoiled(fields))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert all(word in caught.value.details() for word in words), caught.value.details()


def test_the_limit_on_biases_is_named(parrot):
    biases = {str(token): 1 for token in range(1025)}
    assert "1024" in refusal(post(parrot, "/v1/completions", prompt="a", logit_bias=biases))["message"]


def test_json_inside_the_arguments_of_calls_counts_towards_the_limit(parrot):
    call = {"function": {"name": "now", "arguments": "[" + "0," * 1100000 + "0]"}}
    response = post(parrot, "/tokenize", messages=[{"role": "assistant", "tool_calls": [call]}] * 2)
    assert "2097152" in refusal(response)["message"]


def test_oversized_headers_are_refused(parrot):
    url = parrot.router.url + "/v1/models"
    assert requests.get(url, headers={"X-Padding": "a" * 60000}).ok
    assert requests.get(url, headers={"X-Padding": "a" * 66000}).status_code == 400


def test_errors_carry_what_clients_branch_on(parrot):
    assert refusal(post(parrot, "/v1/completions", prompt="a", top_p=7))["param"] == "top_p"
    assert refusal(post(parrot, "/v1/completions", prompt="a" * CONTEXT))["code"] == "context_length_exceeded"
    error = refusal(post(parrot, "/v1/completions", prompt="a", model="你" * 100), 404)
    assert error["code"] == "model_not_found" and MODEL_NAME in error["message"]
    with pytest.raises(grpc.RpcError) as caught:
        parrot.client.generate(prompt="a", model="other")
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_harmless_fields_are_ignored(parrot):
    harmless = {
        "user": "me",
        "metadata": {},
        "best_of": 1,
        "suffix": None,
        "length_penalty": 1.0,
        "novel": [1],
    }
    assert post(parrot, "/v1/completions", prompt="a", max_tokens=2.0, stop="", tools=[], **harmless).ok


def test_an_integer_beyond_64_bits_spoils_nothing_else(parrot: Cluster) -> None:
    wide = 2**64 - 1
    schema = {"title": f'\\" {wide}', "minimum": -wide, "maximum": wide, "enum": [7, -(2**63), 1.5e300]}
    tool = {"type": "function", "function": {"name": "now", "parameters": schema}}
    prompt = post(parrot, "/detokenize", tokens=tokenize(parrot, messages=HELLO, tools=[tool])).json()[
        "prompt"
    ]
    assert json.dumps(schema | {"minimum": float(-wide), "maximum": float(wide)}) in prompt


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": "a", "seed": ' + b"9" * 400 + b"}", "overflow"),
        (b'{"seed": 99999999999999999999, "prompt": "\\', "not valid JSON"),
        (b"[]", "JSON object"),
        (b"[" * 100000, "2048"),
        (b"[" + b"0," * 3000000 + b"0]", "2097152"),
    ],
    ids=case_name,
)
def test_a_malformed_body_is_refused(parrot, body, words):
    response = requests.post(
        parrot.router.url + "/v1/completions", body, headers={"Content-Type": "application/json"}
    )
    assert words in refusal(response)["message"]


@pytest.mark.parametrize(
    ("body", "words"), [(b"\x12\x01\xff", "prompt must be valid UTF-8"), (b"\x12\x7f", "not a")]
)
def test_a_malformed_message_is_refused(parrot, body, words):
    with pytest.raises(grpc.RpcError) as caught:
        list(parrot.client.channel.unary_stream("/baton.v1.Inference/Generate")(body))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT and words in caught.value.details()


@pytest.mark.parametrize("piece_bytes", [1, 1000])
def test_an_oversized_body_is_refused_before_it_is_sent(parrot, piece_bytes):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\ncontent-length: 16777217\r\n\r\n"
    client = HTTPConnection(parrot.router.http, timeout=DEADLINE_S)
    client.request("GET", "/v1/models")
    client.getresponse().read()
    for start in range(0, len(head), piece_bytes):
        client.sock.sendall(head[start : start + piece_bytes])
    assert client.sock.recv(100).startswith(b"HTTP/1.1 413")
    client.close()


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("excess_bytes", [0, 1, 4 << 20])
def test_the_limit_on_a_body_is_exact_and_named(parrot, chunked, excess_bytes):
    body = b'{"prompt": "a"}'.ljust((16 << 20) + excess_bytes)
    headers = {"Content-Type": "application/json", "X-Request-Id": "large"}
    response = requests.post(
        parrot.router.url + "/tokenize", iter([body]) if chunked else body, headers=headers
    )
    assert response.headers["X-Request-Id"] == "large"
    assert "16777216" in refusal(response, 413)["message"] if excess_bytes else response.ok


def test_what_a_web_page_could_send_is_refused(parrot):
    url = parrot.router.url + "/v1/completions"
    refusal(requests.post(url, '{"prompt": "a"}', headers={"Content-Type": "text/plain"}), 415)
    refusal(requests.post(url, json={"prompt": "a"}, headers={"Host": "rebound.invalid"}), 403)
    assert requests.post(url, json={"prompt": "a"}, headers={"Host": "localhost"}).ok


def test_unknown_paths_and_methods_get_json_errors(parrot):
    advice = {"/v1/embeddings": "/v1/chat/completions", "/models": "base URL", "/metrics": "--metrics"}
    for path, words in advice.items():
        assert words in refusal(requests.get(parrot.router.url + path), 404)["message"]
    refusal(requests.get(parrot.router.url + "/v1/completions"), 405)
    refusal(requests.delete(parrot.router.url + "/v1/models"), 405)


def test_no_value_in_any_field_harms_the_router(parrot):
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    good = {
        "messages": [
            *HELLO,
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": "noon"},
        ],
        "tools": [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}],
        "tool_choice": {"type": "function", "function": {"name": "now"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [1]}}},
        "structured_outputs": {"json": None, "regex": None, "choice": None, "json_object": None},
        "stream_options": {"include_usage": True},
        "chat_template_kwargs": {"opening": "So"},
        "logit_bias": {"5": 1},
        "stop": ["x"],
        "stop_token_ids": [7],
    } | dict.fromkeys(
        ["model", "n", "seed", "logprobs", "echo", "stream", "tokens", "continue_final_message"]
    )
    junk = [None, True, -1, 2**63 - 1, 1e300, "", "a\0\u2028", [], [None], [[]], {}, {"": {}}]
    random = Random(1)

    def spoil(value):
        if not isinstance(value, dict | list) or not value or random.random() < 0.15:
            return random.choice(junk)
        copy, key = value.copy(), random.choice([*value] if isinstance(value, dict) else range(len(value)))
        copy[key] = spoil(value[key])
        return copy

    with requests.Session() as session:
        for _ in range(400):
            path = random.choice(["/v1/chat/completions"] * 4 + ["/tokenize", "/detokenize"])
            body = spoil(good)
            response = session.post(parrot.router.url + path, json=body or {})
            assert response.status_code in (200, 400, 404), body


def test_no_damage_to_a_message_harms_the_router(parrot):
    def nested(number, *parts):
        body = b"".join(parts)
        return bytes([number << 3 & 0x7F | 0x82, number >> 4, len(body)]) + body

    call = nested(5, nested(2, b"1"), nested(3, b"now"), nested(4, b"{}"))
    good = b"".join(
        [
            nested(4, nested(1, b"assistant"), nested(2, b"Hi"), call),
            nested(8, b"stop"),
            nested(17, b"\x08\x05\x15\x00\x00\x80\x3f"),
            nested(26, nested(1, b"yes")),
            nested(27, json.dumps(TOOL).encode()),
            nested(31, b"{}"),
        ]
    )
    one_token = b"\x28\x01"
    generate = parrot.client.channel.unary_stream("/baton.v1.Inference/Generate")
    assert list(generate(good + one_token))
    random = Random(2)
    for _ in range(300):
        damaged = bytearray(good)
        damaged[random.randrange(len(good))] = random.randrange(256)
        try:
            list(generate(one_token + bytes(damaged)))
        except grpc.RpcError as error:
            assert error.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND), damaged
