"""Constraints through the whole path. A model with random weights writes only what the masks force on it."""

import json
import re

import pytest

from tests.api.support import WAYS, ask, post, tokenize


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


TEXT, INTEGER, FLAG, NULL = ({"type": kind} for kind in ("string", "integer", "boolean", "null"))
TREE = record(value=INTEGER, children={"type": "array", "items": {"$ref": "#/$defs/Tree"}, "maxItems": 2})
PETS = {"Cat": record(kind={"const": "cat"}, lives=INTEGER), "Dog": record(kind={"const": "dog"}, good=FLAG)}
SCHEMAS = [
    TEXT,
    {"type": "number"},
    {"type": ["boolean", "null", "integer"]},
    {"type": "object"},
    {"enum": ["red", "緑", 'a "quote"', 3, None, [1]]},
    {"type": "integer", "minimum": -20, "exclusiveMaximum": 315},
    {"type": "integer", "minimum": 0, "maximum": 2**64 - 1},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [TEXT, FLAG], "minItems": 2, "maxItems": 2},
    {"type": "array", "items": {"type": "array", "items": FLAG}},
    {"type": "object", "additionalProperties": INTEGER},
    {"type": "object", "properties": {"a": FLAG, "b": INTEGER, "c": NULL}, "required": ["b"]},
    record(name=TEXT, age=INTEGER),
    record(outer=record(inner=record(leaf=FLAG)), **{"名 前": TEXT}),
    record(maybe={"anyOf": [TEXT, NULL], "default": None, "title": "Maybe"}),
    {"$defs": {"Tree": TREE}, "$ref": "#/$defs/Tree"},
    record(next={"anyOf": [{"$ref": "#"}, NULL]}),
    {"$defs": PETS} | record(pet={"anyOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}]}),
]
TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": record(a=INTEGER, b=INTEGER)}},
    {"type": "function", "function": {"name": "now"}},
]


def sample(tiny, way="whole", **fields):
    """Ten replies, leaning towards the marks that close things so that they end soon."""
    closing = {str(token): 2 for token in tokenize(tiny, prompt='"]},<|im_end|>')}
    settings = {
        "n": 10,
        "seed": 1,
        "temperature": 1.5,
        "top_p": 1,
        "repetition_penalty": 1,
        "max_tokens": 2000,
    }
    # A constraint leaves reasoning free, and this model would never end it.
    variables = {"enable_thinking": False}
    settings["chat_template_kwargs"] = json.dumps(variables) if way == "grpc" else variables
    replies, _ = ask(
        tiny, way, messages=[{"role": "user", "content": "Go"}], logit_bias=closing, **settings | fields
    )
    assert {reply.finish_reason for reply in replies} <= {"stop", "tool_calls"}
    return replies


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_every_sample_fits_the_schema(tiny, schema):
    jsonschema = pytest.importorskip("jsonschema")
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    for reply in sample(tiny, response_format=response_format):
        jsonschema.validate(json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("way", WAYS)
def test_patterns_and_choices_hold(tiny, way):
    pattern = r"(你好|hi)-\d{2,4}"
    assert all(re.fullmatch(pattern, reply.text) for reply in sample(tiny, way, regex=pattern))
    assert all(isinstance(json.loads(reply.text), dict) for reply in sample(tiny, way, json_object=True))
    choices = ["yes", "yes!", "非"]
    replies = sample(tiny, way, choice={"values": choices} if way == "grpc" else choices)
    assert {reply.text for reply in replies} <= set(choices)


@pytest.mark.parametrize("way", WAYS)
def test_a_required_call_is_made(tiny, way):
    for reply in sample(tiny, way, tools=TOOLS, tool_choice="required"):
        assert reply.finish_reason == "tool_calls" and not reply.text
        assert all(
            {"add": {"a", "b"}, "now": set()}[name] == json.loads(text).keys() for name, text in reply.calls
        )
    named = (
        {"tool_name": "now"}
        if way == "grpc"
        else {"tool_choice": {"type": "function", "function": {"name": "now"}}}
    )
    assert all(reply.calls == [["now", "{}"]] for reply in sample(tiny, way, tools=TOOLS, **named))


def test_allowed_tools_narrow_the_calls(tiny):
    def choice(mode, name):
        listed = [{"type": "function", "function": {"name": name}}]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}}

    replies = sample(tiny, tools=TOOLS, tool_choice=choice("required", "now"))
    assert all(reply.calls for reply in replies)
    replies += sample(tiny, tools=TOOLS, tool_choice=choice("auto", "now"), guided_json={"const": 7}, n=30)
    assert {name for reply in replies for name, _ in reply.calls} == {"now"}
    assert "7" in {reply.text for reply in replies}
    for mistake in (choice("auto", "then"), choice("none", "now")):
        fields = {"messages": [{"role": "user", "content": "Go"}], "tools": TOOLS, "tool_choice": mistake}
        assert post(tiny, "/v1/chat/completions", **fields).json()["error"]["param"] == "tool_choice"


def test_beside_tools_a_format_allows_either_a_call_or_the_format(tiny):
    replies = sample(tiny, tools=TOOLS, guided_json={"const": 7}, n=30)
    assert {(reply.text, bool(reply.calls)) for reply in replies} == {("7", False), ("", True)}


def test_a_strict_tool_leaves_text_free_and_must_be_enforceable(tiny):
    strict = [{"function": TOOLS[0]["function"] | {"strict": True}}]
    fields = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 8, "temperature": 0}
    (free,), _ = ask(
        tiny, "whole", **fields, tools=strict, logit_bias={str(tokenize(tiny, prompt="x")[0]): 100}
    )
    assert (free.text, free.calls) == ("x" * 8, [])
    strict[0]["function"]["parameters"] = {"type": "object", "not": {}}
    assert post(tiny, "/v1/chat/completions", **fields, tools=strict).json()["error"]["param"] == "tools"
