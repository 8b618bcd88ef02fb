"""Templates that write each kind of markup, and berth_parser through ctypes."""

import ctypes
import json

from support.native import abi, call, library

TURNS = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% if message.reasoning_content %}THOUGHT{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}CALL{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{{ opening }}{% endif %}"
)
THOUGHT = "<think>\n{{ message.reasoning_content }}\n</think>\n\n"
PLAIN_TEMPLATE = TURNS.replace("THOUGHT", "").replace("CALL", "")
JSON_TEMPLATE = TURNS.replace("THOUGHT", THOUGHT).replace(
    "CALL", "<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
)
MARKUP_TEMPLATE = TURNS.replace("THOUGHT", THOUGHT).replace(
    "CALL", "<tool_call>\n<function={{ call.function.name }}>\n</function>\n</tool_call>"
)

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "scale": {"type": "number"},
    "hourly": {"type": "boolean"},
    "at": {"type": "array"},
    "more": {"type": "object"},
    "note": {"type": ["string", "null"]},
    "either": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "unit": {"$ref": "#/$defs/unit"},
}
TOOLS = [
    {"type": "function", "function": {"name": "clock", "parameters": {"properties": {}}}},
    {"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}},
]


class Parser:
    def __init__(self, chat, answers=1, prompt=None, **request):
        self.handle = ctypes.c_void_p()
        request = json.dumps({"messages": [{"role": "user", "content": "Hi"}]} | request).encode()
        prompt = (chat.render_bytes(request) if prompt is None else prompt).encode()
        texts = request, len(request), prompt, len(prompt)
        call("berth_parser_open", chat.handle, *texts, answers, ctypes.byref(self.handle))

    def __del__(self):
        library.berth_parser_close(self.handle)

    def push(self, piece, last=False, index=0):
        view = abi.Answer()
        arguments = index, piece, len(piece), last
        call("berth_parser_feed", self.handle, *arguments, ctypes.byref(view))
        return view

    def streamed(self, index=0):
        """The calls that have begun, as (name, arguments, ended, whole)."""
        view = self.push(b"", index=index)
        calls = view.streamed[: view.streamed_count] if view.streamed_count else []
        texts = [ctypes.string_at(one.arguments, one.arguments_length) for one in calls]
        pairs = zip(calls, texts, strict=True)
        return [(one.name.decode(), text, one.ended, one.whole) for one, text in pairs]

    def feed(self, piece, last=False, index=0):
        """Reasoning and content as bytes, and the calls as (name, arguments)."""
        view = self.push(piece, last, index)
        return (
            ctypes.string_at(view.reasoning, view.reasoning_length),
            ctypes.string_at(view.content, view.content_length),
            [(one.name.decode(), one.arguments.decode()) for one in view.calls[: view.call_count]],
        )
