"""Write a `Chat`'s prompt and call format into a chat template, to be saved with a model.

Then plain `apply_chat_template` gives the text that the model was trained on. A comment in that
template keeps the model's original one, which is what a `Chat` reads from it.
"""

import json
from typing import Any

_KEPT = "{#- nanotir keeps the model's original template here: "
_END_OF_KEPT = " -#}\n"

# This joins the frames, as `Chat.encode` does. Each frame is a list of the texts around a message.
_FRAMES = """\
{%- set has_system = messages[0].role == 'system' -%}
{%- for message in messages[1 if has_system else 0:] -%}
  {%- set text = message.content or '' -%}
  {%- if loop.first and has_system -%}
    {{- ours.custom[0] + messages[0].content + ours.custom[1] + text + ours.custom[2] -}}
  {%- elif loop.first -%}
    {{- ours.opening[0] + text + ours.opening[1] -}}
  {%- elif message.role != 'assistant' -%}
    {{- ours[message.role][0] + text + ours[message.role][1] -}}
  {%- elif not message.tool_calls -%}
    {{- text.removeprefix(ours.reply_start) + ours.end_of_turn -}}
  {%- else -%}
    {%- set call = message.tool_calls[0].function -%}
    {{- text.removeprefix(ours.reply_start) + ('\\n' if text else '') -}}
    {%- if ours.fenced -%}
      {{- '```python\\n' + call.arguments.code + '\\n```\\n' -}}
    {%- elif ours.xml -%}
      {{- ('\\n' if text else '') + '<tool_call>\\n<function=' + call.name + '>\\n' -}}
      {%- for key, value in call.arguments.items() -%}
        {{- '<parameter=' + key + '>\\n' + (value if value is string else value | tojson) -}}
        {{- '\\n</parameter>\\n' -}}
      {%- endfor -%}
      {{- '</function>\\n</tool_call>' + ours.end_of_call -}}
    {%- else -%}
      {{- '<tool_call>\\n' + {'name': call.name, 'arguments': call.arguments} | tojson -}}
      {{- '\\n</tool_call>' + ours.end_of_call -}}
    {%- endif -%}
  {%- endif -%}
{%- endfor -%}
"""


def exported(original: Any, for_other_tools: str, **ours: Any) -> str:
    """Return a chat template that writes a conversation with the frames in `ours`.

    If it is called with a tool that is not among ours, it uses the template `for_other_tools`.
    """
    kept = json.dumps(original).replace("#", "\\u0023")  # or it might end the comment
    comment = _KEPT + kept + _END_OF_KEPT
    set_ours = "{%- set ours = " + repr(ours) + " -%}\n"  # Jinja can read Python's literals
    condition = "{%- if (tools or []) | rejectattr('function.name', 'in', ours.names) | list -%}\n"
    branches = for_other_tools.removesuffix("\n") + "{% else %}" + _FRAMES + "{%- endif -%}"
    return comment + set_ours + condition + branches


def original_of(template: Any) -> Any:
    """Return the template that an exported one keeps. Any other comes back as it is."""
    if isinstance(template, str) and template.startswith(_KEPT):
        return json.loads(template.removeprefix(_KEPT).partition(_END_OF_KEPT)[0])
    return template
