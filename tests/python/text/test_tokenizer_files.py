"""Odd, unsupported and corrupt tokenizer files."""

import copy
import json
import os
import random

import pytest
from support.native import BerthError, Status
from support.resource_limits import capped
from support.tokenizer import (
    FALLBACK_DECODER,
    NFC,
    QWEN_WORDS,
    Tokenizer,
    add_token,
    byte_document,
    byte_level,
    metaspace,
    random_texts,
    replace,
    save,
    sequence,
    split,
    strip,
    template,
)
from transformers import PreTrainedTokenizerFast

FUSE = {"type": "Fuse"}


def tiny_document():
    tokens = ["<unk>", "<s>", "</s>", "a", "b", "▁", "ab", "▁ab", "<0xC3>", "<0xA9>"]
    vocab = {token: i for i, token in enumerate(tokens)}
    model = {"type": "BPE", "vocab": vocab, "merges": [["a", "b"], "▁ ab"], "unk_token": "<unk>"}
    document = {
        "added_tokens": [],
        "normalizer": sequence("normalizers", NFC, replace("\t", " ")),
        "pre_tokenizer": sequence("pretokenizers", split(QWEN_WORDS), metaspace("always", True)),
        "post_processor": template("<s>", "A"),
        "decoder": FALLBACK_DECODER,
        "model": model | {"byte_fallback": True},
    }
    add_token(document, "<s>", special=True, rstrip=True)
    add_token(document, "é!", normalized=True, lstrip=True, single_word=True)
    return copy.deepcopy(document)


def changed(document, path, value):
    *parents, last = path
    holder = document
    for key in parents:
        holder = holder[key]
    holder[last] = value
    return document


def edited(place, value):
    path = [int(key) if key.isdigit() else key for key in place.split(".")]
    return changed(tiny_document(), path, value)


def refusal(folder):
    with pytest.raises(BerthError) as caught:
        Tokenizer(folder)
    return caught.value.status, str(caught.value)


def assert_refused_cheaply(action, expected):
    def check():
        with pytest.raises(BerthError, match=expected):
            action()

    capped(check, mebibytes=32)
    check()


UNSUPPORTED = [
    ("model", {"type": "Unigram", "vocab": [["a", 0.0]]}, 'model: type is "Unigram"'),
    ("model.type", "WordPiece", 'model: type is "WordPiece"'),
    ("model.dropout", 0.1, "model: dropout is 0.1"),
    ("model.continuing_subword_prefix", "##", 'continuing_subword_prefix is "##"'),
    ("model.end_of_word_suffix", "</w>", 'end_of_word_suffix is "</w>"'),
    ("normalizer.normalizers.1", {"type": "NFKC"}, 'normalizer.normalizers[1]: type is "NFKC"'),
    ("normalizer.normalizers", [NFC] * 33, "normalizers[32]: this takes the pipeline past 32"),
    ("pre_tokenizer", {"type": "Whitespace"}, 'pre_tokenizer: type is "Whitespace"'),
    ("pre_tokenizer", split("a", "Around"), 'pre_tokenizer: behavior is "Around"'),
    ("pre_tokenizer", metaspace("first"), 'prepend_scheme "first" after a step'),
    ("post_processor", {"type": "BertProcessing"}, 'post_processor: type is "BertProcessing"'),
    ("post_processor", template("A", "A"), "repeats Sequence A"),
    ("post_processor", template(*["<s>"] * 257, "A"), "more than 256 tokens"),
    ("post_processor", sequence("processors", template("A"), template("A")), "only one Template"),
    ("decoder", {"type": "CTC"}, 'decoder: type is "CTC"'),
    ("decoder", strip(), "Strip at this place"),
    ("decoder", sequence("decoders", FUSE, byte_level()), "ByteLevel at this place"),
    ("decoder", sequence("decoders", FUSE, strip(stop=1)), "decoders[1]: stop is 1"),
    ("decoder", replace("▁", " ", "Regex"), "Replace by Regex"),
    ("decoder", replace("▁▁", " "), 'pattern is "▁▁"'),
    ("decoder", replace("▁", "_"), 'content is "_"'),
    ("normalizer", replace("é!", ""), "added_tokens[1]: content has 0 bytes once normalized"),
    ("normalizer", replace("!", "!" * 99), "content has 101 bytes once normalized"),
    ("added_tokens.1.content", "x" * 5000, "has 5000 bytes; the limit is 4096"),
    *[
        ("pre_tokenizer", split("ab" + construct), f"at offset {offset}: {construct[offset - 2 :]}")
        for construct, offset in [
            *[(text, 2) for text in [r"\w", r"\b", r"\h", r"\C", r"\K", r"\xe9", r"\p{Word}"]],
            *[(text, 2) for text in ["(?m:.)", "(?i)a|b", "(*ACCEPT)", "{,2}", "{1,2}+", "{2}?"]],
            *[(text, 4) for text in ["[a[b]]", "[a&&b]"]],
            *[(rf"[\p{{L}}&&{rest}", 8) for rest in ["]", "[^a]]", "[^]]", r"\p{Han}]", r"\p{L}"]],
        ]
    ],
]

INVALID = [
    ("model", None, "model is missing"),
    ("model", [], "model is [], but must be an object"),
    ("model.vocab", None, "model: vocab is missing"),
    ("model.vocab", ["a"], 'model: vocab is ["a"]'),
    *[
        ("model.vocab.a", bad, 'model.vocab: "a" has id')
        for bad in [-1, 100_000, 2**31, 2**32 + 3, 10**30, 3.5, "3", None]
    ],
    ("model.vocab.b", 3, 'model.vocab: "a" and "b" both have id 3'),
    ("model.vocab.<0xA9>", 10, 'added_tokens[1]: "<0xA9>" and "é!" both have id 10'),
    ("model.merges", None, "model: merges is missing"),
    ("model.merges", "a b", 'model: merges is "a b"'),
    ("model.merges.1", "a c", 'model.merges[1] needs "c"'),
    ("model.merges.1", ["b", "a"], 'model.merges[1] needs "ba"'),
    *[
        ("model.merges.0", bad, "model.merges[0] is")
        for bad in ["ab", "a b b", ["a"], ["a", 1], ["a", "b", "b"], None, 7]
    ],
    ("model.byte_fallback", "yes", 'model: byte_fallback is "yes"'),
    ("added_tokens", {}, "added_tokens is {}"),
    ("added_tokens.0", "<s>", "added_tokens[0]: content is missing"),
    ("added_tokens.1.id", 2**31, "added_tokens[1]: id is 2147483648"),
    ("added_tokens.1.id", -1, "added_tokens[1]: id is -1"),
    ("added_tokens.1.lstrip", 1, "added_tokens[1]: lstrip is 1"),
    ("normalizer", "NFC", "normalizer must be an object"),
    ("normalizer", {}, "normalizer: type is missing"),
    ("normalizer.normalizers", None, "normalizer: normalizers is missing"),
    ("normalizer.normalizers.1.pattern", {}, "normalizers[1]: pattern must hold"),
    *[
        ("pre_tokenizer.pretokenizers.0", split(bad), "pretokenizers[0]: pattern does not compile")
        for bad in ["(a", "[a", "a\\", "*", r"\p{Q}"]
    ],
    ("pre_tokenizer.pretokenizers.1.replacement", "", 'pretokenizers[1]: replacement is ""'),
    ("post_processor", template("<s>"), "post_processor: single must be a list that holds"),
    ("post_processor", template("<cls>", "A"), 'post_processor: single names "<cls>"'),
    ("post_processor.special_tokens.<s>.ids", [99], 'gives "<s>" the id 99'),
]


@pytest.mark.parametrize(
    ("status", "place", "value", "expected"),
    [pytest.param(Status.UNSUPPORTED, *row, id=row[2]) for row in UNSUPPORTED]
    + [pytest.param(Status.INVALID, *row, id=row[2]) for row in INVALID],
)
def test_a_refusal_names_the_file_and_the_key(status, place, value, expected, tmp_path):
    found, message = refusal(save(tmp_path, edited(place, value)))
    assert message.startswith(f"{tmp_path}/tokenizer.json: ")
    assert expected in message
    assert found == status


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "is empty"),
        (b'{"model": {"vocab": {"a', "ends too early"),
        (b'{"model": "\\', "ends too early"),
        (b"[" * 1000, "not a JSON object"),
        (b'{"model": "\xc0\x80"}', "byte 0xC0 at offset 11"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize(
    "name", ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
)
def test_a_file_that_is_not_json_is_named(name, content, expected, tmp_path):
    (save(tmp_path, tiny_document()) / name).write_bytes(content)
    status, message = refusal(tmp_path)
    assert status == Status.INVALID
    assert name in message and expected in message


def test_only_an_absent_tokenizer_json_is_not_found(tmp_path):
    neither = f"{tmp_path} has neither tokenizer.json nor tiktoken.model"
    assert refusal(tmp_path) == (Status.NOT_FOUND, neither)
    (tmp_path / "tokenizer.json").symlink_to("nowhere")
    assert refusal(tmp_path)[0] == Status.INVALID


def test_a_file_saved_on_windows_gives_the_same_ids(tmp_path):
    texts = random_texts(8, 50)
    expected = list(map(Tokenizer(save(tmp_path, byte_document())).encode, texts))
    text = json.dumps(byte_document(), indent=2).replace("\n", "\r\n")
    (tmp_path / "tokenizer.json").write_bytes(text.encode("utf-8-sig"))
    assert list(map(Tokenizer(tmp_path).encode, texts)) == expected


def test_truncation_and_padding_in_the_file_leave_a_prompt_alone(tmp_path):
    settings = {"truncation": {"max_length": 1}, "padding": {"strategy": {"Fixed": 9}}}
    assert Tokenizer(save(tmp_path, tiny_document() | settings)).encode("ab ab") == [7, 7]


@pytest.mark.parametrize(
    ("place", "value", "text", "expected"),
    [
        ("model.unk_token", "<none>", "z", r"no token for U\+007A"),
        ("pre_tokenizer", split("(?:c|cc)+$"), "c" * 60 + "!", "gave up on this text"),
        ("normalizer.normalizers", [replace("c", "c" * 9)] * 32, "c", "grow this text"),
    ],
    ids=["missing unk_token", "runaway pattern", "runaway growth"],
)
def test_a_flaw_that_one_text_meets_fails_only_that_text(place, value, text, expected, tmp_path):
    ours = Tokenizer(save(tmp_path, edited(place, value)))
    assert_refused_cheaply(lambda: ours.encode(text), expected)
    assert ours.encode("ab")[-1] in (6, 7)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    os.truncate(save(tmp_path, tiny_document()) / "tokenizer.json", 2**27 + 1)
    assert_refused_cheaply(lambda: Tokenizer(tmp_path), f"tokenizer.json.*{2**27}")


def test_a_text_past_the_limit_is_refused_unread(tmp_path):
    ours, text = Tokenizer(save(tmp_path, tiny_document())), bytes(2**28 + 1)
    assert_refused_cheaply(lambda: ours.encode(text), f"the limit is {2**28}")


# ---- Mutation -----------------------------------------------------------------------------------


def places(value, path=()):
    """Every value inside a document, with the keys that lead to it."""
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key), inner
            yield from places(inner, (*path, key))


def mutate_tree(generator):
    document = tiny_document()
    odd = [None, True, -1, 11, 65_000, 2**63, 0.5, "", "\0", "\\", "é", [], {}, byte_level()]
    for _ in range(generator.randint(1, 3)):
        found = list(places(document))
        value = generator.choice(odd) if generator.random() < 0.5 else generator.choice(found)[1]
        changed(document, generator.choice(found)[0], copy.deepcopy(value))
    return json.dumps(document).encode()


def mutate_bytes(generator, data):
    data = bytearray(data)
    for _ in range(generator.randint(0, 3)):
        at = generator.randrange(len(data) + 1)
        alphabet = generator.choice([b'\\"[]{}(),:|*+?^ 019u', range(256)])
        data[at : at + generator.randrange(3)] = generator.choices(alphabet, k=1)
    return bytes(data)


def test_mutated_files_are_refused_or_work(tmp_path):
    generator = random.Random(9)
    original = json.dumps(tiny_document(), ensure_ascii=False).encode()
    texts = random_texts(9, 50, ["<s>", "é!", " ab"])
    outcomes = set()
    for _ in range(2000):
        by_tree = generator.random() < 0.5
        data = mutate_tree(generator) if by_tree else mutate_bytes(generator, original)
        (tmp_path / "tokenizer.json").write_bytes(data)
        try:
            ours = Tokenizer(tmp_path)
            ours.decode([*ours.encode(generator.choice(texts), add_special=True), *range(14)])
            outcomes.add(Status.OK)
        except BerthError as error:
            assert "tokenizer.json" in str(error), data
            outcomes.add(error.status)
    assert outcomes == {Status.OK, Status.INVALID, Status.UNSUPPORTED}


def test_mutated_text_comes_back_whole_or_is_refused(tmp_path):
    generator = random.Random(10)
    ours = Tokenizer(save(tmp_path, byte_document()))
    for text in random_texts(10, 3000, ["<s>"]):
        data = mutate_bytes(generator, text.encode())
        try:
            expected = data.decode()
        except UnicodeDecodeError as error:
            with pytest.raises(BerthError, match=f"at offset {error.start}$"):
                ours.encode(data)
        else:
            assert ours.decode(ours.encode(data)) == expected


@pytest.mark.parametrize(
    "files",
    [
        {
            "tokenizer_config.json": {
                "added_tokens_decoder": {
                    "301": {"content": "<b>", "special": True, "rstrip": True},
                    "300": {"content": "<a>", "special": False},
                },
                "additional_special_tokens": ["<e>"],
                "image_token": "<d>",
                "eos_token": "<c>",
            }
        },
        {
            "tokenizer_config.json": {"pad_token": "<a>"},
            "special_tokens_map.json": {"bos_token": {"content": "<b>", "lstrip": True}},
        },
    ],
)
def test_tokens_that_only_the_config_declares_have_autotokenizers_ids(tmp_path, files):
    save(tmp_path, byte_document())
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    ours, theirs = Tokenizer(tmp_path), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    text = "<a> <b> x<c><d><e>"
    ids = theirs.encode(text, add_special_tokens=False)
    assert ours.encode(text) == ids
    assert len(ids) < len(text) - 3
    assert ours.decode(ids, skip_special=True) == theirs.decode(ids, skip_special_tokens=True)
