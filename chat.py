"""chat.py: how a tool call is written and found, and how a conversation becomes tokens.

There are two call formats. In both, the model writes the left side and we write the right:

    hermes   <tool_call>                                  a `tool` message, as the
             {"name": "code_interpreter",                 model's chat template
              "arguments": {"code": "print(6 * 7)"}}      renders it
             </tool_call><end of turn>

    fenced   ```python                                    ```output
             print(6 * 7)                                 42
             ```                                          ```

A base model has no chat template. It gets a dialogue in plain text, "User: ..." and "Assistant:
...", which it may also end by closing its <answer> or by starting on the user's next line.

A conversation is built piece by piece and never rendered again as a whole, because templates
rewrite history (Qwen3's drops earlier reasoning). SFT and rollouts use the same pieces, so the
model sees one format in both.

Imports: transformers, for the tokenizer.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

_Message = dict[str, Any]
_TOOL_NAME = "code_interpreter"
_TOOL = {
    "type": "function",
    "function": {
        "name": _TOOL_NAME,
        "description": "Run a Python program and return what it prints.",
        "parameters": {
            "type": "object",
            "properties": {"code": {"type": "string", "description": "The program to run."}},
            "required": ["code"],
        },
    },
}
_PYTHON_FENCE = re.compile(r"```python[ \t]*\n(.*?)(?<=\n)```", re.DOTALL)
_HERMES_CALL = re.compile(r"<tool_call>(.*?)(</tool_call>|$)", re.DOTALL)
_CODE = re.compile(r"```python.*?(\n```\n|(?P<still_open>\Z))", re.DOTALL)
_DIALOGUE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}\n\n"
    "{% elif m.role == 'user' %}User: {{ m.content }}\n"
    "{% else %}Assistant:\n{{ m.content }}{{ eos_token }}\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_REPLY_MARK, _CONTENT_MARK = "@@reply@@", "@@content@@"


@dataclass(frozen=True)
class Call:
    """A call found in a turn."""

    prose: str  # what the model wrote before it
    code: str
    error: str | None = None  # if the call is malformed, what to tell the model


class Chat:
    """One model's tokenizer and one call format. The format "none" offers no tool.

    `examples` are the messages of solved problems, shown before each question. `plain` uses the
    plain dialogue even if there is a chat template. We write `reply_start` for the model.
    """

    def __init__(
        self,
        model: str,
        call_format: str,
        system_prompt: str,
        examples: Sequence[_Message] = (),
        plain: bool = False,
        reply_start: str = "",
    ) -> None:
        if call_format not in ("hermes", "fenced", "none"):
            raise ValueError(f"unknown call format {call_format!r}. Use hermes, fenced or none.")
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model)
        if plain or not self.tokenizer.chat_template:  # it is saved with the trained model
            bos = self.decode(self.tokenizer.encode(""))
            self.tokenizer.chat_template = bos + _DIALOGUE
        plain = _DIALOGUE in self.tokenizer.chat_template
        self._endings = ("</answer>", "\nUser:") if plain else ()
        self._reply_start = reply_start
        self._hermes, self._has_tool = call_format == "hermes", call_format != "none"
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._examples = list(examples)
        if self._hermes and "<tool_call>" not in self._render([{"role": "user", "content": "?"}]):
            raise ValueError(
                f"{model} has no chat template with <tool_call>. Pass --call-format fenced."
            )

        # The end of a turn is what the template puts after a reply. It need not be the eos token.
        added = self.tokenizer.get_added_vocab()
        after_reply = self._after_reply("user")
        self._end = max(filter(after_reply.startswith, added), key=len, default="")
        if not self._end:
            raise ValueError(f"the chat template of {model} ends turns with no token. Use another.")
        self.stop_ids = tuple(sorted({added[self._end], self.tokenizer.eos_token_id} - {None}))
        self._frames = {
            "user": after_reply.removeprefix(self._end),
            "tool": self._after_reply("tool").removeprefix(self._end)
            if self._hermes
            else f"```output\n{_CONTENT_MARK}\n```\n",
        }
        controls = [re.escape(token) for token in added if len(token.strip()) > 1]
        self._control_start = re.compile(f"(?={'|'.join(controls)})(.)", re.DOTALL)

    def prompt(self, question: str) -> list[int]:
        """The tokens that come before the model's first turn."""
        return self.encode([*self._examples, {"role": "user", "content": question}])[0]

    def stop_strings(self, turn: str, *, may_call: bool) -> tuple[str, ...]:
        """Where to look at `turn` again. Reasoning stops where code opens, code where it closes."""
        stops: tuple[str, ...] = self._endings
        if may_call and self._has_tool and not self._hermes:
            in_code = any(code["still_open"] is not None for code in _CODE.finditer(turn))
            stops = ("```\n",) if in_code else ("```python", *stops)
        # A sampler sees only new text, and a paused turn may hold the first half of a stop.
        return tuple(s[n:] for s in stops for n in range(len(s)) if turn.endswith(s[:n]))

    def has_ending(self, turn: str) -> bool:
        """Has a plain dialogue's reply ended in words, without the end-of-turn token?"""
        return any(ending in _CODE.sub("", turn) for ending in self._endings)

    def find_call(self, turn: str, *, ended: bool) -> Call | None:
        """The first call in what the model wrote. `ended`: it wrote its end-of-turn token too."""
        match = (_HERMES_CALL if self._hermes else _PYTHON_FENCE).search(turn)
        # A hermes call ends its turn. A fenced call pauses it, and its output lands in the turn.
        if match is None or not self._has_tool or ended != self._hermes:
            return None
        prose = turn[: match.start()].removesuffix("\n")
        if not self._hermes:
            return Call(prose, match[1].removesuffix("\n"))
        try:
            function = json.loads(match[1], strict=False)  # allow raw newlines in the code
            if not match[2]:
                raise ValueError("</tool_call> is missing")
            return Call(prose, _code_of(function))
        except (ValueError, RecursionError) as error:
            return Call(prose, "", error=f"Malformed call: {error}")

    def tool_reply(self, output: str) -> list[int]:
        """The tokens between a call and the model's next turn."""
        # A program could print "<|im_end|>" to forge a turn. A zero-width space makes it text.
        return self._framed("tool", self._control_start.sub("\\1\u200b", output))

    def encode(self, messages: Sequence[_Message]) -> tuple[list[int], list[int]]:
        """The tokens that a rollout would build, and a mask that is 1 on the model's own."""
        roles = "".join(_role_letter(message) for message in messages)
        if not re.fullmatch(r"s?u((ct)*au)*((ct)*a)?", roles):
            raise ValueError("its turns are not in the order question, (call, output)..., answer")
        first = roles.index("u") + 1
        system = [] if roles[0] == "s" else self._system
        tokens = self._ids(self._render([*system, *messages[:first]]))
        mask = [0] * len(tokens)
        for message in messages[first:]:
            if message["role"] == "assistant":
                piece = self._ids(self._write_turn(message))
            elif message["role"] == "tool":
                piece = self.tool_reply(message["content"])
            else:
                piece = self._framed("user", message["content"])
            tokens += piece
            mask += [int(message["role"] == "assistant")] * len(piece)
        return tokens, mask

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def pieces(self, tokens: Sequence[int], mask: Sequence[int]) -> list[tuple[int, str]]:
        """The text, cut wherever its author changes, with each piece's mask."""
        runs = groupby(zip(mask, tokens, strict=True), key=lambda pair: pair[0])
        return [(own, self.decode([token for _, token in run])) for own, run in runs]

    def _write_turn(self, message: _Message) -> str:
        """The inverse of find_call: the text that the model would write for this message."""
        text = message["content"] or ""
        if not message.get("tool_calls"):
            return text + self._end
        if not self._has_tool:
            raise ValueError("it makes a call, and --no-tool is set")
        if len(message["tool_calls"]) > 1:
            raise ValueError("it makes several calls in one turn")
        code = _code_of(message["tool_calls"][0]["function"])
        text += "\n" if text else ""
        if not self._hermes:
            return f"{text}```python\n{code}\n```\n"
        call = json.dumps({"name": _TOOL_NAME, "arguments": {"code": code}}, ensure_ascii=False)
        return f"{text}<tool_call>\n{call}\n</tool_call>{self._end}"

    def _after_reply(self, role: str) -> str:
        """What the template writes from the end of a reply, around a message, to the next reply."""
        probe = [("user", "?"), ("assistant", _REPLY_MARK), (role, _CONTENT_MARK)]
        text = self._render([{"role": who, "content": content} for who, content in probe])
        return text.partition(_REPLY_MARK)[2].lstrip()

    def _render(self, messages: Sequence[_Message]) -> str:
        tools = [_TOOL] if self._hermes else None
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise ValueError(
                f"the chat template says: {error}. Try --system-prompt '' or --call-format fenced."
            ) from None
        return text + self._reply_start

    def _framed(self, role: str, content: str) -> list[int]:
        return self._ids(self._frames[role].replace(_CONTENT_MARK, content))

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def call_message(prose: str, code: str) -> _Message:
    """An assistant message that calls the tool, in the OpenAI style."""
    call = {"type": "function", "function": {"name": _TOOL_NAME, "arguments": {"code": code}}}
    return {"role": "assistant", "content": prose, "tool_calls": [call]}


def _role_letter(message: _Message) -> str:
    """s(ystem), u(ser), t(ool), and for the assistant c(all) or a(nswer)."""
    return "c" if message.get("tool_calls") else message["role"][0]


def _code_of(function: Any) -> str:
    if not isinstance(function, dict) or function.get("name") != _TOOL_NAME:
        raise ValueError(f'the only tool is "{_TOOL_NAME}"')
    arguments = function.get("arguments")
    if not isinstance(arguments, dict) or not isinstance(arguments.get("code"), str):
        raise ValueError('"arguments" must be an object with a string "code"')
    fenced = _PYTHON_FENCE.fullmatch(arguments["code"].strip())  # models often fence it anyway
    return fenced[1].removesuffix("\n") if fenced else arguments["code"]
