"""A model for every family's markup: seeded weights, and a tokenizer with all their marks."""

import json

import tokenizers

from support.checkpoints import write_json
from support.completions import byte_level
from support.models import END, SPECIAL_TOKENS, published_config, tiny_tokenizer
from support.server import Server

# What makes a template write each row of src/text/markup.c, in its order.
CALL_SIGNS = {
    "openai": "<|channel|> functions. <|message|>",
    "qwen3_coder": "<tool_call> <function= </think>",
    "glm47": "<tool_call> </arg_key><arg_value>",
    "glm45": "<tool_call> <arg_key>",
    "minimax_m2": "<minimax:tool_call>",
    "muse": "<atem:invoke to=self<|message|>",
    "deepseek_v32": "<｜DSML｜function_calls>",
    "deepseek_v4": "<｜DSML｜tool_calls>",
    "deepseek_v41": "<｜DSML｜ calls>",
    "deepseek_v3": "<｜tool▁sep｜> ```json",
    "deepseek_v31": "<｜tool▁sep｜>",
    "kimi_k2": "<|tool_call_argument_begin|>",
    "gemma4": "<|tool_call> <channel|>",
    "granite": "<|tool_call|> <|start_of_role|>",
    "mistral": "[TOOL_CALLS] [ARGS]",
    "mistral_list": "[TOOL_CALLS]",
    "lfm2": "<|tool_call_start|>",
    "olmo3": "<function_calls> <functions>",
    "inkling": "<|content_invoke_tool_json|> <|content_thinking|>",
    "hermes": "<tool_call> </think>",
    "llama3_json": '<|start_header_id|> "parameters": ',
}
SPECIAL = """<|channel|> <|message|> <|start|> <|end|> <|constrain|> <|eom|>
    <tool_call> </tool_call> <think> </think> ｜DSML｜ <｜tool▁sep｜>
    <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <|"|> <｜tool▁call▁begin｜>
    <｜tool▁call▁end｜> <|tool_calls_section_begin|> <|tool_call_begin|>
    <|tool_call_argument_begin|> <|tool_call_end|> <|tool_calls_section_end|>
    <|tool_call> <tool_call|> <|channel> <channel|> <|tool_call|> [TOOL_CALLS]
    [ARGS] [THINK] [/THINK] <|tool_call_start|> <|content_invoke_tool_json|>
    <|content_thinking|> <|content_text|> <|end_message|> <|message_model|>
    <|python_tag|>"""

# Ordinary tokens: those that end a tagged value, and those that could mislead a parser.
CLOSERS = ["\n</parameter>\n", "</parameter>\n", "</arg_value>", "</atem:parameter>\n"]
CLOSERS += ["</｜DSML｜parameter>\n", "</｜DSML｜ parameter>\n"]
CLOSERS += ["</function>", "\n</tool_call>", "</invoke>", "\n</minimax:tool_call>"]
CLOSERS += ["</atem:invoke>", "</｜DSML｜invoke>", "</｜DSML｜ invoke>"]
CLOSERS += [f"\n</｜DSML｜{name}>" for name in ("function_calls", "tool_calls", " calls")]
# These only save steps.
WORDS = ['parameter name="', 'invoke name="', '" string="', "function_calls>", "parameter="]
WORDS += ["arg_key>", "arg_value>", '"name": "', '"arguments": ', "atem:", "minimax:tool_call>"]
TRAPS = ["<parameter=days>\nx", '<parameter name="days">x', '<atem:parameter name="days">x']
TRAPS += ["<arg_key>days</arg_key><arg_value>x", "</parameter>", "</atem:parameter>", "1", "[]"]
TRAPS += ["</function></tool_call>", "\\u0061", "\\/", "None", "\\n"]


def template_for(signs):
    return "{{ tools | length if tools }}{# " + signs + " #}:"


class Marked:
    """A folder for dummy weights. It ends with <|stop|>, since gpt-oss has a use for <|end|>."""

    def __init__(self, folder):
        document = json.loads(tiny_tokenizer().to_str())
        vocabulary = document["model"]["vocab"]
        vocabulary |= {token: END + index for index, token in enumerate(SPECIAL_TOKENS)}
        self.ids = {chr(byte): vocabulary[byte_level([byte])] for byte in range(128)}
        for piece in CLOSERS + WORDS + TRAPS:
            self.ids[piece] = vocabulary.setdefault(byte_level(piece.encode()), len(vocabulary))
        self.folder, self.tokenizer = folder, tokenizers.Tokenizer.from_str(json.dumps(document))
        self.tokenizer.add_special_tokens(SPECIAL.split())
        self.tokenizer.save(str(folder / "tokenizer.json"))
        self.ids |= {mark: self.tokenizer.token_to_id(mark) for mark in SPECIAL.split()}
        self.ids["<|stop|>"] = self.tokenizer.token_to_id("<|stop|>")
        sizes = {"vocab_size": self.tokenizer.get_vocab_size(), "num_hidden_layers": 1}
        config = published_config("llama", eos_token_id=self.ids["<|stop|>"], **sizes)
        write_json(folder / "config.json", config)

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def decode(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def server(self):
        flags = "--load-format=dummy", "--threads=1", "--trust-request-chat-template"
        return Server(self.folder, *flags)

    def biases(self, by_piece):
        return {self.ids[piece]: bias for piece, bias in by_piece.items()}
