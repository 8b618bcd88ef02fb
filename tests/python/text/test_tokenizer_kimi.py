"""Kimi's tiktoken.model, against tiktoken, and a tokenizer.json that is converted from it."""

import base64
import random
import unicodedata

import pytest
from berth import LLM, SamplingParams
from support.checkpoints import write_json
from support.command import TEMPLATE, berth, copy_of
from support.completions import byte_level as spell
from support.kimi import (
    BYTES,
    KIMI_WORDS,
    NAMED,
    PIECE,
    RUN,
    Tiktoken,
    config_for,
    lines_of,
    save_kimi,
    seeded_tokens,
)
from support.meter import Meter
from support.native import BerthError, Status
from support.tokenizer import (
    BLOCKS,
    Tokenizer,
    assert_same,
    byte_document,
    byte_level,
    open_both,
    random_texts,
    save,
    splits_then_bytes,
)

MIB = 2**20
# Han has letters, numbers and symbols. The marks after them are only among its extensions.
EXTRA = ["々", "〇", "〡", "⺀", "𠀀", "。", "、", "〆", "ー", "\u302a", "A专b", " Qzqjx", "aaaaa"]


@pytest.fixture(scope="module")
def oracle():
    return Tiktoken(seeded_tokens())


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return Tokenizer(save_kimi(tmp_path_factory.mktemp("kimi"), seeded_tokens()))


def assert_ids(ours, oracle, count):
    reserved = [name for name in oracle.added if "reserved" in name][::100]
    for text in random_texts(1, count, [*EXTRA, *NAMED.values(), *reserved]):
        ids = oracle.encode(text)
        assert ours.encode(text) == ours.encode(text, True) == ids, ascii(text)
        assert ours.decode(ids) == text


def test_ids_equal_tiktoken_s(ours, oracle):
    assert_ids(ours, oracle, 3000)


@pytest.mark.slow
def test_ids_equal_tiktoken_s_on_published_ranks(public_data, tmp_path):
    lines = (public_data / "tokenizers/qwen/qwen.tiktoken").read_bytes().splitlines()
    tokens = [base64.b64decode(line.split()[0]) for line in lines]
    assert lines_of(tokens) == lines
    ours, oracle = Tokenizer(save_kimi(tmp_path, tokens)), Tiktoken(tokens)
    assert_ids(ours, oracle, 3000)
    letters = "".join(random.Random(0).choices("etaoinshr", k=RUN + 9))
    for text in (public_data / "vectors/qwen2.inp").read_text(), letters, " " * 2 * RUN + "a":
        assert ours.encode(text) == oracle.encode(text)


def test_any_order_of_ranks_merges_as_in_tiktoken(tmp_path):
    """A token may then outrank its own parts, and several pairs may spell it."""
    generator = random.Random(0)
    words = {"".join(generator.choices("abc", k=generator.randint(2, 6))) for _ in range(400)}
    tokens = [*BYTES, *map(str.encode, sorted(words))]
    generator.shuffle(tokens)
    ours, oracle = Tokenizer(save_kimi(tmp_path, tokens)), Tiktoken(tokens)
    for length in [*range(1, 200), RUN]:
        text = "".join(generator.choices("abc", k=length))
        assert ours.encode(text) == oracle.encode(text)


def test_every_id_decodes_as_in_tiktoken_and_only_special_ones_are_skipped(ours, oracle):
    ids = list(range(oracle.encoding.n_vocab))
    assert list(map(ours.token_bytes, ids)) == oracle.encoding.decode_tokens_bytes(ids)
    hidden = {"[BOS]", "[EOS]", "<|im_end|>", "[UNK]", "[PAD]"}
    shown = "".join(name for name in oracle.added if name not in hidden)
    assert ours.decode(list(oracle.added.values()), skip_special=True) == shown


LONG = {
    "a word": "b" + "a" * 2 * RUN,
    "characters, not bytes": "专" + "专家" * RUN,
    "spaces": "e\n" + " " * 2 * RUN + "e",
    "what only Python calls a space": " " * (RUN - 2) + "\x1c" + " " * 9,
    "a text": " expert" * (PIECE // 7 + 5),
    "a run across the end of a piece": "a " * (PIECE // 2 - 3) + "b" + "a" * 2 * RUN,
    "after a named token": "aaa[EOS]b" + "a" * 2 * RUN,
    "a reserved token": "a" * (RUN - 5) + f"<|reserved_token_{len(seeded_tokens()) + 5}|>",
}


@pytest.mark.parametrize("name", LONG)
def test_long_texts_and_runs_are_cut_where_kimi_cuts_them(ours, oracle, name):
    text, ids = LONG[name], oracle.encode(LONG[name])
    assert ids != oracle.uncut(text)
    assert ours.encode(text, max_tokens=len(ids)) == ids
    assert ours.encode(text, max_tokens=100, truncate=True) == ids[-100:]
    with pytest.raises(BerthError, match=f"more than {len(ids) - 1} tokens"):
        ours.encode(text, max_tokens=len(ids) - 1)


def test_a_long_text_is_refused_before_any_memory_is_taken(ours):
    for unit in "a", "the expert ", "专家":
        with pytest.raises(BerthError, match="more than 100 tokens"):
            ours.encode(unit * 100_000, max_tokens=100, meter=Meter(0).struct)


# A tokenizer.json with the same pattern


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    vocab = {spell(token): rank for rank, token in enumerate(seeded_tokens())}
    cuts = [(token[:at], token[at:]) for token in vocab for at in range(1, len(token))]
    merges = [pair for pair in cuts if vocab.keys() >= set(pair)]
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": True}
    steps = {"pre_tokenizer": splits_then_bytes(KIMI_WORDS), "decoder": byte_level()}
    return open_both(save(tmp_path_factory.mktemp("converted"), {"model": model} | steps))


def test_a_converted_file_equals_the_library(converted):
    assert_same(*converted, random_texts(2, 1000, EXTRA))


def test_an_intersection_takes_no_memory_for_each_character_of_a_word(converted):
    for letter in "A", "a", "\u0301":
        text = letter * (MIB // 4)
        ids = converted[0].encode(text, meter=Meter(8 * MIB).struct)
        assert converted[0].decode(ids) == text


@pytest.mark.parametrize(
    "pattern",
    [
        r"\p{Han}+|\p{Hiragana}+|\p{Katakana}+|\p{Hangul}+",
        r"\P{Han}+",
        r"[\p{L}\p{Nd}\p{Ps}&&[^\p{Han}\p{Lu}]&&[^\p{Hangul}]]+",
        r"[^\p{L}\p{Cc}&&\p{Lo}\p{C}]+",
        r"[[^\P{Han}]&&\p{N}\p{So}]+",
    ],
)
def test_scripts_and_intersections_split_as_in_the_library(pattern, tmp_path):
    characters = [chr(code) for low, high in BLOCKS for code in range(low, min(high, low + 600))]
    text = "".join(c for c in characters if unicodedata.category(c) != "Cn")
    document = byte_document(normalizer={"type": "Replace", "pattern": {"Regex": pattern}})
    document["normalizer"]["content"] = "!"
    ours, library = open_both(save(tmp_path, document))
    assert ours.decode(ours.encode(text)) == library.normalizer.normalize_str(text) != text


# Files

SAVED = {
    "CRLF": lambda lines: b"\r\n".join([*lines, b""]),
    "CR": b"\r".join,
    "a BOM and no last newline": lambda lines: b"\xef\xbb\xbf" + b"\n".join(lines),
    "blank lines and tabs": lambda lines: b" \n\n ".join(lines).replace(b"= ", b"=\t"),
    "sorted": lambda lines: b"\n".join(sorted(lines)),
}


@pytest.mark.parametrize("way", SAVED)
def test_ranks_as_users_save_them_give_the_same_ids(oracle, tmp_path, way):
    save_kimi(tmp_path, seeded_tokens())
    (tmp_path / "tiktoken.model").write_bytes(SAVED[way](lines_of(seeded_tokens())))
    assert_ids(Tokenizer(tmp_path), oracle, 50)


def refusal(folder, status=Status.INVALID):
    with pytest.raises(BerthError) as caught:
        Tokenizer(folder)
    assert caught.value.status == status
    return str(caught.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *[
            (line, "expected a token in base64")
            for line in [b"YWI=", b"YWI 256", b"Y=I= 256", b"==== 256", b"YW\xffI 256", b"YWI= -1"]
        ],
        (b"YWI= 256 256", "expected a token in base64"),
        (b"YWI= " + b"9" * 30, "expected a token in base64"),
        (b"YWI= 257", "the rank is 257, but with 257 tokens it must be from 0 to 256"),
        (b"YWI= 7", "an earlier line has the rank 7 too"),
        (b"YQ== 256", "an earlier line has this token too, with the rank 97"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    save_kimi(tmp_path, [*BYTES, b"ab"])
    (tmp_path / "tiktoken.model").write_bytes(b"\r\n".join([*lines_of(BYTES), b"", line]))
    assert f"tiktoken.model, line 258: {message}" in refusal(tmp_path)


def test_ranks_past_a_limit_or_without_a_byte_are_refused(tmp_path):
    assert "no token for the byte 0xFF" in refusal(save_kimi(tmp_path, BYTES[:-1]))
    assert "no token for the byte 0x00" in refusal(save_kimi(tmp_path, []))
    save_kimi(tmp_path, [*BYTES, b"a" * 2049])
    assert "line 257: the token has 2049 bytes" in refusal(tmp_path, Status.UNSUPPORTED)
    runs = [bytes([letter]) * count for letter in range(48, 123) for count in range(2, 340)]
    assert "4194304 merges" in refusal(save_kimi(tmp_path, BYTES + runs), Status.UNSUPPORTED)


@pytest.mark.parametrize("lost", [3, 100])
def test_ranks_that_are_cut_short_do_not_shift_the_special_tokens(tmp_path, lost):
    save_kimi(tmp_path, seeded_tokens()[:-lost])
    write_json(tmp_path / "tokenizer_config.json", config_for(len(seeded_tokens())))
    assert f" {len(seeded_tokens()) - lost} ranks" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("named", "status", "message"),
    [
        ([], Status.INVALID, "must be an object"),
        ({"255": {"content": "<a>"}}, Status.INVALID, ".255: the id must be from 256"),
        ({"a": {"content": "<a>"}}, Status.INVALID, ".a: the id must be from 256"),
        ({"256": "<a>"}, Status.INVALID, ".256: content is missing"),
        ({"256": {"content": ""}}, Status.INVALID, ".256: content is empty"),
        (dict.fromkeys(["256", "257"], {"content": "<a>"}), Status.INVALID, "of id 256 too"),
        ({"256": {"content": "<a>", "lstrip": True}}, Status.UNSUPPORTED, "lstrip is true"),
    ],
)
def test_a_bad_added_token_is_named(tmp_path, named, status, message):
    found = refusal(save_kimi(tmp_path, BYTES, added_tokens_decoder=named), status)
    assert "tokenizer_config.json" in found and message in found


def test_tokens_from_fine_tuning_follow_the_reserved_ones(tmp_path):
    named = {"512": {"content": "<a>"}, "513": {"content": "ab"}}
    ours = Tokenizer(save_kimi(tmp_path, BYTES, added_tokens_decoder=named))
    assert ours.encode("<a>ab<|reserved_token_511|>") == [512, 513, 511]


def test_only_kimi_s_and_moonlight_s_classes_are_taken_to_have_this_pattern(tmp_path):
    def folder(name):
        return save_kimi(tmp_path, BYTES, auto_map=name and {"AutoTokenizer": [name, None]})

    for name in None, "owner/model--tokenization_moonshot.TikTokenTokenizer":
        assert Tokenizer(folder(name)).encode("a[EOS]") == [97, 257]
    other = folder("tokenization_kimia.TikTokenTokenizer")
    assert "does not name Kimi's tokenizer" in refusal(other, Status.NOT_FOUND)


def test_the_command_and_the_package_chat_through_it(reciter, tmp_path):
    folder = save_kimi(copy_of(reciter, tmp_path), BYTES, chat_template=TEMPLATE, eos_token="[BOS]")
    assert berth("run", folder, "-p", "hi").stdout == "wxyz\n"
    with LLM(folder, max_total_tokens=256) as llm:
        (output,) = llm.chat([{"role": "user", "content": "hi"}], SamplingParams(temperature=0))
    assert (output.prompt_token_ids, output.outputs[0].text) == (list(b"user:hi;v"), "wxyz")
