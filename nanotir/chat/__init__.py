"""How a tool call is written and found, and how a conversation becomes tokens.

There are two call formats. In both, the model writes the left side and we write the right:

    hermes   <tool_call>                                  a `tool` message, as the
             {"name": "code_interpreter",                 model's chat template
              "arguments": {"code": "print(6 * 7)"}}      renders it
             </tool_call><end of turn>

    fenced   ```python                                    ```output
             print(6 * 7)                                 42
             ```                                          ```

A hermes call may name any tool. Inside <think> it is only a draft. If the template knows no such
calls, we declare the tools in the system prompt and put their output in a user's turn. If it has
XML in place of the JSON, as Qwen3.5's does, we read and write that.

A base model has no chat template. It gets a dialogue in plain text, "User: ..." and "Assistant:
...", which it may also end by closing its <answer> or by starting on the user's next line.

A conversation is built piece by piece and never rendered again as a whole, because templates
rewrite history (Qwen3's drops earlier reasoning). SFT and rollouts use the same pieces, so the
model sees one format in both.
"""

from nanotir.chat.messages import PYTHON, Call, call_message, named_call_message
from nanotir.chat.template import Chat

__all__ = ["PYTHON", "Call", "Chat", "call_message", "named_call_message"]
