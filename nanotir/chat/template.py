"""`Chat`: turns messages into tokens through a model's chat template, and finds calls in text."""

import json
import re
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer, GenerationConfig

from nanotir.chat import fenced, hermes
from nanotir.chat.messages import (
    PYTHON,
    Call,
    Message,
    Schema,
    call_message,
    check_order,
    checked_arguments,
    kind_of_turn,
    python_tool,
    system_messages,
    tool_names,
)
from nanotir.chat.state import check_stateless

_PLAIN_DIALOGUE = (  # the chat template that a base model gets
    "{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}\n\n"
    "{% elif m.role == 'user' %}User: {{ m.content }}\n"
    "{% else %}Assistant:\n{{ m.content }}{{ eos_token }}\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_PLAIN_ENDINGS = ("</answer>", "\nUser:")

# We learn what a template writes around a message by rendering these marks as the messages.
_REPLY_MARK = "@@reply@@"
_CODE_MARK = "@@code@@"
_CONTENT_MARK = "@@content@@"
_QUESTION = {"role": "user", "content": "?"}
_TOOL_RESPONSE = f"<tool_response>\n{_CONTENT_MARK}\n</tool_response>"

_KEPT_TEMPLATE = re.compile(r"\{#- nanotir keeps the model's original template here: (.*) -#\}\n")


def _original_template(template: Any) -> Any:
    """Undo the wrapping in which release a7ad0ee saved a template. Any other comes back as it is.

    That release wrote a template of its own, whose first line keeps the original as JSON.
    """
    default = template.get("default") if isinstance(template, dict) else template
    kept = _KEPT_TEMPLATE.match(default or "")
    return json.loads(kept[1]) if kept else template


class Chat:
    """One model's tokenizer and one call format. The format "none" offers no tool.

    `examples` are the messages of solved problems, shown before each question. `plain` uses the
    plain dialogue even if there is a chat template. We write `reply_start` for the model.
    `tools` are the JSON schemas of the named tools, beside `python` if that is on.
    """

    def __init__(
        self,
        model: str,
        call_format: str | None = None,  # these two are required: see the first error below
        system_prompt: str | None = None,
        examples: Sequence[Message] = (),
        plain: bool = False,
        reply_start: str = "",
        tools: Sequence[Schema] = (),
        tool_text: tuple[str, str] | None = None,
        python: bool = True,
    ) -> None:
        if call_format is None or system_prompt is None:
            raise ValueError(
                "Chat needs a call format and a system prompt. To use a trained model with its "
                "own, write `with open_agent(FOLDER) as agent:`, from nanotir.evaluate."
            )
        if call_format not in ("hermes", "fenced", "none"):
            raise ValueError(f"unknown call format {call_format!r}. Use hermes, fenced or none.")
        if tools and call_format != "hermes":
            raise ValueError("only a hermes call can name a tool. Pass --call-format hermes.")
        self._tools = [python_tool(tool_text), *tools] if python else list(tools)
        names = tool_names(self._tools)
        if len(set(names)) < len(names):
            raise ValueError(f"two tools share a name: {', '.join(names)}. Rename one.")
        self._model = model
        self._hermes = call_format == "hermes"
        self._fenced = call_format == "fenced"
        self._system_prompt = system_prompt
        self._examples = list(examples)
        self._reply_start = reply_start
        # Training phrases each question itself, by its domain. `open_agent` has it done here.
        self.phrase: Callable[[str], str] = lambda question: question

        self.tokenizer: Any = AutoTokenizer.from_pretrained(model)
        # The tokenizer is saved with a trained model, so it keeps the model's own template, which
        # other programs rely on. The plain dialogue is used in its place, and never stored in it.
        self.tokenizer.chat_template = _original_template(self.tokenizer.chat_template)
        self._plain_template = None
        if plain or not self.tokenizer.chat_template:
            self._plain_template = self.decode(self.tokenizer.encode("")) + _PLAIN_DIALOGUE  # BOS
        # Earlier releases did store it.
        is_plain = _PLAIN_DIALOGUE in (self._plain_template or self.tokenizer.chat_template)
        self._endings = _PLAIN_ENDINGS if is_plain else ()

        # Either the template declares the tools, or we do.
        self._native = self._hermes and self._template_declares_tools()
        self._xml = False

        # A frame is our text between two of the model's turns, with a mark where the content goes.
        self._end_of_turn, self._user_frame = self._split_end_token(self._after_reply())
        self._end_of_call = self._end_of_turn
        if self._hermes:
            self._tool_frame = self._user_frame.replace(_CONTENT_MARK, _TOOL_RESPONSE)
        else:
            self._tool_frame = f"```output\n{_CONTENT_MARK}\n```\n"

        # The template or `reply_start` may open a <think> for the model.
        self._opens_think = hermes.ends_in_think(self._user_frame)

        if self._native:
            self._learn_template_calls()
        self.stop_ids = self._find_stop_ids()

        # This matches the first character of any control token, such as the "<" of "<|im_end|>".
        controls = [token for token in self.tokenizer.get_added_vocab() if len(token.strip()) > 1]
        if self._hermes and not self._native:
            controls += ["<tool_response>", "</tool_response>"]
        any_control = "|".join(re.escape(token) for token in controls)
        self._control_start = re.compile(f"(?={any_control})(.)", re.DOTALL)

    @property
    def thinks(self) -> bool:
        """Say whether the model reasons in a <think> by its own template, and so needs many tokens.

        Such a template opens the <think>, or leaves that to the model and has a switch that closes
        it in advance, as Qwen3's has. A `reply_start` that closes it turns the reasoning off.
        """
        by_default = self._apply_template([_QUESTION], None).rstrip()
        if by_default.endswith("</think>") or "</think>" in self._reply_start:
            return False
        switched_off = self._apply_template([_QUESTION], None, enable_thinking=False).rstrip()
        return by_default.endswith("<think>") or switched_off.endswith("</think>")

    def prompt(self, question: str, system: str = "") -> list[int]:
        """Return the tokens before the model's first turn: system prompt, examples and question.

        `system` is a problem's own system message, which follows the run's system prompt.
        """
        asked = {"role": "user", "content": self.phrase(question)}
        opening = system_messages(self._system_prompt, system)
        tokens, _ = self.encode([*opening, *self._examples, asked])
        return tokens

    def stop_strings(self, turn: str, *, may_call: bool) -> tuple[str, ...]:
        """List the strings at which the sampler should pause, given the turn so far."""
        _, in_code = fenced.outside_code(turn)
        stops: tuple[str, ...]
        if not (self._fenced and may_call):
            stops = self._endings
        elif in_code:
            stops = ("```\n",)  # only the fence can end code, which may well hold "</answer>"
        else:
            stops = ("```python", *self._endings)

        # A sampler searches only the new text, and a paused turn may end in the first part of a
        # stop string. Then the rest of that string is a stop too. A cut at 0 gives all of it.
        rests = []
        for stop in stops:
            for cut in range(len(stop)):
                if turn.endswith(stop[:cut]):
                    rests.append(stop[cut:])
        return tuple(rests)

    def has_ending(self, turn: str) -> bool:
        """Say whether a plain dialogue's reply has ended in words, with no end-of-turn token."""
        if not self._endings:
            return False
        if self._hermes:
            turn = hermes.without_calls(turn, self._opens_think)
        prose, _ = fenced.outside_code(turn)
        return any(ending in prose for ending in self._endings)

    def find_call(self, turn: str, *, ended: bool) -> Call | None:
        """Find the first call in a turn. `ended` says whether the model has ended the turn."""
        if self._hermes and (ended or self.has_ending(turn)):  # a hermes call ends its turn
            return hermes.find_call(turn, self._tools, self._xml, self._opens_think)
        if self._fenced and not ended:  # a fenced call pauses it, and the output lands in the turn
            return fenced.find_call(turn)
        return None

    def tool_reply(self, output: str) -> list[int]:
        """Build the tokens between a call and the model's next turn."""
        # A program could print "<|im_end|>" to forge a turn. A zero-width space makes it text.
        harmless = self._control_start.sub("\\1\u200b", output)
        return self._ids(self._tool_frame.replace(_CONTENT_MARK, harmless))

    def encode(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        """Build the tokens that a rollout would, and a mask that is 1 on those the model writes."""
        check_order(messages)
        check_stateless(messages)
        if kind_of_turn(messages[0]) == "system":
            opening = list(messages[:2])
            rest = messages[2:]
        else:
            opening = [*system_messages(self._system_prompt), messages[0]]
            rest = messages[1:]

        prompt = self._render(self._with_declaration(opening))
        tokens = self._ids(prompt)
        mask = [0] * len(tokens)
        for previous, message in pairwise([opening[-1], *rest]):
            by_model = message["role"] == "assistant"
            if by_model:
                # After a fenced call's output, the same reply goes on.
                starts_reply = self._hermes or previous["role"] == "user"
                piece = self._ids(self._write_turn(message, starts_reply=starts_reply))
            elif message["role"] == "tool":
                piece = self.tool_reply(message["content"])
            else:
                piece = self._ids(self._user_frame.replace(_CONTENT_MARK, message["content"]))
            tokens += piece
            weight = int(message.get("weight", 1)) if by_model else 0  # 0 leaves a turn untrained
            mask += [weight] * len(piece)
        return tokens, mask

    def decode(self, tokens: Sequence[int]) -> str:
        """Turn tokens into their exact text, control tokens included."""
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def pieces(self, tokens: Sequence[int], mask: Sequence[int]) -> list[tuple[int, str]]:
        """Cut the text wherever its author changes. Return each piece's mask value and text."""
        pieces = []
        for by_model, run in groupby(zip(tokens, mask, strict=True), key=lambda pair: pair[1]):
            pieces.append((by_model, self.decode([token for token, _ in run])))
        return pieces

    def dialogue(self) -> dict[str, Any]:
        """Describe an episode's text, for a program that has no `Chat`, such as a model card's.

        "prompt" is the text before and after the question, and "output" that around a tool's
        output. "calls" is how the model writes a call, and "endings" are words that end its reply.
        """
        question = {"role": "user", "content": _CONTENT_MARK}
        opening = [*system_messages(self._system_prompt), question]
        prompt = self._render(self._with_declaration(opening))
        calls = "fenced" if self._fenced else None
        if self._hermes:
            calls = "xml" if self._xml else "json"
        return {
            "prompt": prompt.split(_CONTENT_MARK),
            "output": self._tool_frame.split(_CONTENT_MARK),
            "calls": calls,
            "tools": self._tools if calls else [],
            "endings": self._endings,
        }

    # Writing a conversation.

    def _with_declaration(self, opening: list[Message]) -> list[Message]:
        """Add the tools to the first question or its system message, if the template does not."""
        if self._native or not self._hermes:
            return opening
        *system, question = opening
        texts = [message["content"] for message in system if message["content"]]
        instructions = "\n\n".join([*texts, hermes.declare(self._tools)])
        probe = [{"role": "system", "content": _CONTENT_MARK}, _QUESTION]
        if _CONTENT_MARK in self._try_template(probe):
            return [{"role": "system", "content": instructions}, question]
        return [{"role": "user", "content": f"{instructions}\n\n{question['content']}"}]

    def _write_turn(self, message: Message, *, starts_reply: bool = True) -> str:
        """Write the text that the model would for this message. It is the inverse of find_call."""
        prose = message["content"] or ""
        if self._fenced and prose.rstrip().endswith("```"):
            prose = prose.rstrip()  # or the newline would make a last block a call
        if starts_reply:
            prose = self._after_our_opening(prose)
        calls = message.get("tool_calls")
        # RL runs every python block, even one that was meant as a draft. The exception is a single
        # program at the very end of the answer.
        draft = fenced.find_call(prose) if self._fenced else None
        is_final_program = not calls and prose.endswith("```") and prose.count("```python") == 1
        if draft and not is_final_program:
            raise ValueError("its text has a python block that did not run, and RL would run it")
        if not calls:
            return prose + self._end_of_turn
        if not (self._hermes or self._fenced):
            raise ValueError("it makes a call, and --no-tool is set")
        name = calls[0]["function"].get("name")
        if name not in tool_names(self._tools):
            raise ValueError(f'it calls the unknown tool "{name}", see --tools')
        arguments = checked_arguments(name, calls[0]["function"].get("arguments"))
        if self._fenced:
            turn = fenced.write_call(prose, arguments["code"])
            call = fenced.find_call(turn)
            if call is None or call.code.split() != arguments["code"].split():
                raise ValueError("its call could not be read back, for a fence in its text or code")
            return turn

        if hermes.ends_in_think(prose, self._opens_think):
            prose += "\n</think>\n"  # or the call would be only a draft
        write_call = hermes.write_xml_call if self._xml else hermes.write_json_call
        turn = write_call(prose, name, arguments)
        call = self.find_call(turn, ended=True)
        if call is None or call.error or call.notice:
            raise ValueError("its call could not be read back, for a tag in its text or arguments")
        return turn + self._end_of_call

    def _after_our_opening(self, reply: str) -> str:
        """Adjust a stored reply's start to what the prompt has already written for the model.

        If the prompt ends with `reply_start` or opens a <think>, the reply must not repeat that.
        """
        ours = self._user_frame  # it ends with what we have written
        start = self._reply_start
        if start and ours.endswith(start) and reply.startswith(start):
            return reply.removeprefix(start)
        if reply.lstrip().startswith("<think>"):
            _, _, thought = reply.partition("<think>")
            if self._opens_think:
                return thought.removeprefix("\n") if ours.endswith("\n") else thought
            if "</think>" in ours:  # we closed it too, so the reasoning stays as ordinary text
                return thought.replace("</think>", "", 1).lstrip()
        if self._hermes and self._opens_think and "</think>" not in reply:  # it has no reasoning
            return "\n</think>\n\n" + reply
        return reply

    def _render(self, messages: Sequence[Message]) -> str:
        """Put messages through the chat template, up to where the model starts to write."""
        try:
            text = self._apply_template(messages, self._tools if self._native else None)
        except TemplateError as error:
            raise ValueError(
                f"the chat template says: {error}. Try --system-prompt '' or --call-format fenced."
            ) from None
        if text.rstrip().endswith("<think>"):
            return text + self._reply_start.removeprefix("<think>").lstrip()
        return text + self._reply_start

    def _apply_template(
        self, messages: Sequence[Message], tools: list[Schema] | None, **switches: bool
    ) -> str:
        """Return the template's text for these messages, with the start of the model's turn."""
        return self.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=self._plain_template,
            add_generation_prompt=True,
            tokenize=False,
            **switches,
        )

    def _ids(self, text: str) -> list[int]:
        """Tokenize a piece of text, without adding special tokens such as BOS."""
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    # Finding out what the chat template writes, by rendering short probe conversations.

    def _try_template(self, messages: Sequence[Message], tools: list[Schema] | None = None) -> str:
        """Render a probe, or return "" if the template cannot."""
        try:
            return self._apply_template(messages, tools)
        except (TemplateError, TypeError):
            return ""

    def _template_declares_tools(self) -> bool:
        """Say whether the template asks for <tool_call>, and shows each named tool."""
        prompt = self._try_template([_QUESTION], self._tools)
        for tool in self._tools:
            others = [other for other in self._tools if other is not tool]
            is_named = tool["function"]["name"] != PYTHON
            if is_named and self._try_template([_QUESTION], others) == prompt:
                return False
        return "<tool_call>" in prompt

    def _after_reply(self) -> str:
        """Find what the template writes after a reply: a user's message, then a new start."""
        reply = {"role": "assistant", "content": _REPLY_MARK}
        text = self._render([_QUESTION, reply, {"role": "user", "content": _CONTENT_MARK}])
        _, _, after = text.partition(_REPLY_MARK)
        return after

    def _learn_template_calls(self) -> None:
        """Check that we can read the template's own call, and find what it writes after one."""
        probe = [
            _QUESTION,
            call_message(_REPLY_MARK, _CODE_MARK),
            {"role": "tool", "content": _CONTENT_MARK},
        ]
        text = self._render(probe) if self._try_template(probe, self._tools) else ""
        prompt = self._render([_QUESTION])
        _, _, after = text.partition(_REPLY_MARK)
        if _CODE_MARK in text:
            start = text.rfind("<tool_call>", 0, text.index(_CODE_MARK))
            own_call, closing_tag, after = text[start:].partition("</tool_call>")
            self._xml = "<function=" in own_call
            call = hermes.find_call(own_call + closing_tag, [python_tool()], self._xml, False)
            is_readable = call is not None and call.code == _CODE_MARK
        else:  # it renders no calls, so the prompt's example is all there is to go by
            self._xml = "<function=" in prompt
            is_readable = self._xml or not hermes.OTHER_SYNTAX.search(prompt)
        if not is_readable:
            raise ValueError(
                f"the chat template of {self._model} writes a call neither as hermes JSON nor as "
                "<function=...> XML. Pass --call-format fenced, or --plain-dialogue."
            )
        # If the template shows no output, or differs on <think> after it, the user's frame stays.
        if _CONTENT_MARK in after and hermes.ends_in_think(after) == self._opens_think:
            self._end_of_call, self._tool_frame = self._split_end_token(after)

    def _split_end_token(self, after_turn: str) -> tuple[str, str]:
        """Split what follows a turn into the token that ends it, and the frame."""
        # That token need not be eos. It may be the next role's, and so differ after a call.
        text = after_turn.lstrip()
        candidates = [token for token in self.tokenizer.get_added_vocab() if text.startswith(token)]
        if not candidates:
            raise ValueError(
                f"the chat template of {self._model} ends turns with no token. "
                "Use another, or pass --plain-dialogue."
            )
        end_token = max(candidates, key=len)
        return end_token, text.removeprefix(end_token)

    def _find_stop_ids(self) -> tuple[int, ...]:
        """Collect the tokens that end a turn: the template's, the tokenizer's and the model's."""
        control_ids = self.tokenizer.get_added_vocab()
        stop_ids = {control_ids[self._end_of_turn], control_ids[self._end_of_call]}
        if self.tokenizer.eos_token_id is not None:
            stop_ids.add(self.tokenizer.eos_token_id)
        try:
            eos = GenerationConfig.from_pretrained(self._model).eos_token_id
        except OSError:  # the file is optional
            eos = None
        eos_ids = eos if isinstance(eos, list) else [eos]
        # An id of ordinary text is a default that was meant for another vocabulary.
        stop_ids.update(set(eos_ids) & set(control_ids.values()))
        return tuple(sorted(stop_ids))
