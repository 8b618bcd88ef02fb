"""Folders with a tokenizer as Kimi publishes it, and their ids by tiktoken."""

import base64
import functools
import json
import re

import tiktoken

from support.checkpoints import write_json
from support.completions import byte_level
from support.tokenizer import CONTRACTIONS, SPACES, SPECIAL, trained

LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_WORDS = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
)
PIECE, RUN, RESERVED = 400_000, 25_000, 256
# By their distance from the last rank. All but the last three are special.
NAMED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 254: "[UNK]", 255: "[PAD]"}
NAMED |= {11: "<|tool_call_begin|>", 22: "<think>", 23: "<é ü>"}
BYTES = [bytes([byte]) for byte in range(256)]


@functools.cache
def seeded_tokens():
    """In the order of their ranks. They cross every boundary, so that a wrong cut changes ids."""
    byte_of = {byte_level(byte): byte for byte in BYTES}
    vocab = json.loads(trained(in_bytes=True))["model"]["vocab"]
    learned = [b"".join(map(byte_of.get, token)) for token in vocab if token not in SPECIAL]
    # No two tokens make the first, so only a whole word can be it.
    runs = [b" Qzqjx", b"aa", b"aaaa", b"aaa"]
    return tuple(dict.fromkeys([*learned, *runs]))


def lines_of(tokens):
    return [b"%s %d" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]


def config_for(count, **changes):
    named = {
        str(count + offset): {"content": content, "special": content.startswith("[")}
        for offset, content in NAMED.items()
    }
    return {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": named,
        "additional_special_tokens": ["<|im_end|>"],
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    } | changes


def save_kimi(folder, tokens, **changes):
    (folder / "tokenizer.json").unlink(missing_ok=True)
    (folder / "tiktoken.model").write_bytes(b"\n".join([*lines_of(tokens), b""]))
    write_json(folder / "tokenizer_config.json", config_for(len(tokens), **changes))
    return folder


class Tiktoken:
    """transformers finds the named tokens, and Kimi's class cuts the rest for tiktoken."""

    def __init__(self, tokens):
        ids = range(len(tokens), len(tokens) + RESERVED)
        self.added = {NAMED.get(i - len(tokens), f"<|reserved_token_{i}|>"): i for i in ids}
        ranks = {token: rank for rank, token in enumerate(tokens)}
        self.encoding = tiktoken.Encoding(
            "kimi", pat_str=KIMI_WORDS, mergeable_ranks=ranks, special_tokens=self.added
        )

    def uncut(self, text):
        return self.encoding.encode(text, allowed_special="all")

    def encode(self, text):
        parts = re.split(f"({'|'.join(map(re.escape, NAMED.values()))})", text)
        pieces = [part[at : at + PIECE] for part in parts for at in range(0, len(part), PIECE)]
        return [token for piece in pieces for part in cut_runs(piece) for token in self.uncut(part)]


def cut_runs(text):
    runs = re.finditer(r"\s+|\S+", text)
    cuts = [at for run in runs for at in range(run.start() + RUN, run.end(), RUN)]
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
