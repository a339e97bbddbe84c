"""The hermes format: a call is JSON, or for some templates XML, between <tool_call> tags."""

import json
import re
from collections.abc import Sequence
from typing import Any

from nanotir.chat.messages import PYTHON, Call, Schema, checked_arguments, tool_names

_ONE_CALL_A_TURN = "Only the first call was run. Make one call per turn."

# A thought, the end of a thought that nothing opened, or a call. What is never closed takes the
# rest of the text, so no text is searched twice. Each case opens with a bare "<", so that `re` can
# skip from one to the next.
_THOUGHT_OR_CALL = re.compile(
    r"<think>.*?(?:</think>|\Z)"
    r"|<(?P<end_of_thought>/think)>"
    r"|<tool_call>(?P<body>.*?)(?P<closing_tag></tool_call>|$)",
    re.DOTALL,
)
_XML_FUNCTION = re.compile(r"<function=(?P<name>[^<>]*)>(?P<parameters>.*)</function>", re.DOTALL)
_XML_PARAMETER = re.compile(r"\s*<parameter=(?P<key>[^<>]*)>(?P<value>.*)", re.DOTALL)
_OTHER_TYPES = {  # the schema's types, other than "string", that a value has
    int: ["integer", "number"],
    float: ["number"],
    bool: ["boolean"],
    list: ["array"],
    dict: ["object"],
    type(None): ["null"],
}
# An example call that goes on with a tag or a bracket, and not with {"name": ...}.
OTHER_SYNTAX = re.compile(r"""<tool_call>[^<("']*(?:<(?!/?tool_call>)|\()[^"']*</tool_call>""")


def declare(tools: Sequence[Schema]) -> str:
    """Say how to call the tools, in few tokens: a line for each, such as "f(x: integer): ..."."""
    lines = ['Call a tool as <tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>']
    for tool in tools:
        function = tool["function"]
        parameters = function.get("parameters", {})
        signature = []
        sentences = [function.get("description", "")]
        for name, schema in parameters.get("properties", {}).items():
            optional = "" if name in parameters.get("required", ()) else "?"
            signature.append(f"{name}{optional}: {_type_of(schema)}")
            if schema.get("description") and function["name"] != PYTHON:
                sentences.append(f"{name}: {schema['description']}")
        lines.append(f"{function['name']}({', '.join(signature)}): {' '.join(sentences)}")
    return "\n".join(lines)


def _type_of(schema: Schema) -> str:
    """Write an argument's type as one word if that says it all, or else as JSON."""
    details = {key: value for key, value in schema.items() if key != "description"}
    if list(details) == ["type"] and isinstance(details["type"], str):
        return details["type"]
    return json.dumps(details, ensure_ascii=False)


def write_json_call(prose: str, name: str, arguments: dict[str, Any]) -> str:
    """Return a turn's text: the prose, and then the call as JSON between <tool_call> tags."""
    if prose:
        prose += "\n"
    function = {"name": name, "arguments": arguments}
    return f"{prose}<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>"


def write_xml_call(prose: str, name: str, arguments: dict[str, Any]) -> str:
    """Return a turn's text: the prose, and then the call as XML between <tool_call> tags."""
    if prose:
        prose = prose.rstrip() + "\n\n"
    lines = ["<tool_call>", f"<function={name}>"]
    for key, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        lines += [f"<parameter={key}>", text, "</parameter>"]
    return prose + "\n".join([*lines, "</function>", "</tool_call>"])


def find_call(turn: str, tools: list[Schema], xml: bool, in_think: bool) -> Call | None:
    """Return the first call outside <think>, or None if the turn makes none.

    A malformed call comes back with an `error` for the model to read. `in_think` says that the turn
    starts inside a <think>.
    """
    calls = _hermes_calls(turn, in_think)
    if not calls:
        return None
    first = calls[0]
    prose = turn[: first.start()].removesuffix("\n")
    notice = _ONE_CALL_A_TURN if len(calls) > 1 else ""
    name = PYTHON
    try:
        if xml and not first["body"].lstrip().startswith("{"):
            function = _read_xml(first["body"], tools)
        else:
            function = json.loads(first["body"], strict=False)  # allow raw newlines in the code
        if not first["closing_tag"]:
            raise ValueError("</tool_call> is missing")
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(_list_tools(tools))
        name = function["name"]
        if name not in tool_names(tools):
            raise ValueError(_list_tools(tools))
        arguments = checked_arguments(name, function.get("arguments", {}))
    except (ValueError, RecursionError) as error:
        return Call(prose, code="", error=f"Malformed call: {error}", name=name, notice=notice)
    if name == PYTHON:
        return Call(prose, arguments["code"], notice=notice)
    return Call(prose, code="", name=name, arguments=arguments, notice=notice)


def _hermes_calls(turn: str, in_think: bool) -> list[re.Match[str]]:
    """List the <tool_call> blocks outside <think>. One inside is a draft, or a mere mention."""
    start = 0
    if in_think:
        start = turn.find("</think>")
        if start < 0:
            return []
    calls: list[re.Match[str]] = []
    for match in _THOUGHT_OR_CALL.finditer(turn, start):
        if match["end_of_thought"]:  # chat templates treat all text before it as reasoning
            calls.clear()
        elif match["body"] is not None:
            calls.append(match)
    return calls


def without_calls(turn: str, in_think: bool) -> str:
    """Return the turn's text with its calls cut out. Drafts inside <think> stay."""
    prose = []
    position = 0
    for call in _hermes_calls(turn, in_think):
        prose.append(turn[position : call.start()])
        position = call.end()
    return "".join(prose) + turn[position:]


def ends_in_think(text: str, in_think: bool = False) -> bool:
    """Say whether a <think> is open after this text, given whether one was before it."""
    if in_think:
        text = "<think>" + text
    return text.rfind("<think>") > text.rfind("</think>")


def _read_xml(body: str, tools: list[Schema]) -> dict[str, Any]:
    """Read <function=NAME><parameter=KEY>VALUE</parameter>...</function> as its JSON would be."""
    function = _XML_FUNCTION.fullmatch(body.strip())
    if function is None:
        raise ValueError("expected <function=NAME>...</function>")
    schemas: dict[str, Schema] = {}
    for tool in tools:
        if tool["function"]["name"] == function["name"]:
            schemas = tool["function"].get("parameters", {}).get("properties", {})

    *pieces, rest = function["parameters"].split("</parameter>")
    if rest.strip():
        raise ValueError("</parameter> is missing")
    arguments = {}
    for piece in pieces:
        parameter = _XML_PARAMETER.fullmatch(piece)
        if parameter is None:
            raise ValueError("expected <parameter=KEY>VALUE</parameter>")
        text = parameter["value"].removeprefix("\n").removesuffix("\n")
        arguments[parameter["key"]] = _xml_value(text, schemas.get(parameter["key"], {}))
    return {"name": function["name"], "arguments": arguments}


def _xml_value(text: str, schema: Schema) -> Any:
    """Give a value its type. XML has no quotes, so only the schema can tell "12" from 12."""
    types = []
    for option in schema.get("anyOf", [schema]):
        kind = option.get("type")
        types += kind if isinstance(kind, list) else [kind]
    if schema.get("nullable"):
        types.append("null")
    python_words = {"True": "true", "False": "false", "None": "null"}  # templates write these too
    try:
        value = json.loads(python_words.get(text, text))
    except ValueError:
        return text  # for the tool to accept or refuse
    is_other_type = any(kind in types for kind in _OTHER_TYPES.get(type(value), ()))
    if "string" in types and not is_other_type:
        return text
    return value


def _list_tools(tools: Sequence[Schema]) -> str:
    """Return the message that tells the model which tools it may call."""
    quoted = ", ".join(f'"{name}"' for name in tool_names(tools))
    return f"the only tool is {quoted}" if len(tools) == 1 else f"the only tools are {quoted}"
