"""Where a sample ends and what its text holds, on a model that recites a script."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.checkpoints import EMBEDDING, HEAD, NORM, edit_json, read_tensors
from support.engine import Finish
from support.models import END, MARK, STOP, TURN, VOCABULARY, encode, tiny_tokenizer

UNKNOWN = VOCABULARY - 1
SCRIPT = [*encode("abcdef€g"), MARK, *encode("h"), UNKNOWN, *encode("ij"), END, *encode("kl")]
SCRIPT += [TURN, *encode("mn"), STOP, *encode("o")]
START = SCRIPT[-1:]
TO_END = SCRIPT[: SCRIPT.index(END) + 1]


@pytest.fixture
def reciter(models, altered):
    """Its layers add nothing, and its head maps each token of the script to the next."""
    tensors = read_tensors(models("llama"))
    for name in tensors:
        if name.endswith(("o_proj.weight", "down_proj.weight", HEAD)):
            tensors[name] = np.zeros_like(tensors[name])
    tensors[NORM] = np.ones_like(tensors[NORM])
    tensors[HEAD][SCRIPT] = tensors[EMBEDDING][np.roll(SCRIPT, 1)]
    return altered(models("llama"), tensors)


@pytest.fixture
def engine(start, reciter):
    return start(reciter)


def ending(output):
    return output.finish, output.text, output.stop_token, output.stop_string


def test_the_end_token_is_counted_but_not_shown(engine):
    output = engine.generate(START, max_tokens=50)
    assert output.tokens == TO_END
    assert ending(output) == (Finish.STOPPED, "abcdef€ghij", END, -1)


def test_a_stop_on_the_last_allowed_token_is_a_stop(engine):
    assert engine.generate(START, max_tokens=len(TO_END)).finish == Finish.STOPPED
    assert engine.generate(START, max_tokens=len(TO_END) - 1).finish == Finish.LENGTH


def test_any_of_the_three_files_end_tokens_stops(start, reciter):
    edit_json(reciter / "config.json", eos_token_id=END)
    edit_json(reciter / "generation_config.json", eos_token_id=[UNKNOWN, TURN])
    edit_json(reciter / "tokenizer_config.json", eos_token="<|stop|>")
    engine = start(reciter)
    stops = [engine.generate(encode(letter), max_tokens=50).stop_token for letter in "hikm"]
    assert stops == [UNKNOWN, END, TURN, STOP]


@pytest.mark.parametrize("special", [False, True])
def test_ignoring_the_end_token_gives_the_tokenizers_text(engine, special):
    tokens = SCRIPT * 2
    output = engine.generate(
        START, max_tokens=len(tokens), ignore_eos=True, keep_special_text=special
    )
    assert output.tokens == tokens
    text = tiny_tokenizer().decode(tokens, skip_special_tokens=not special)
    assert ending(output) == (Finish.LENGTH, text, -1, -1)


def test_an_id_past_the_tokenizers_is_a_valid_prompt(engine):
    assert engine.generate([UNKNOWN], max_tokens=2).text == "ij"


@pytest.mark.parametrize("keep", [False, True])
def test_a_stop_token_stops_even_when_the_end_token_is_ignored(engine, keep):
    stops = encode("zl")
    output = engine.generate(
        START, max_tokens=50, stop_tokens=stops, ignore_eos=True, keep_stop_text=keep
    )
    assert ending(output) == (Finish.STOPPED, "abcdef€ghijk" + "l" * keep, stops[1], -1)


STOP_STRINGS = {
    "three tokens long": (["zz", "cde"], "ab", 1, 5),
    "the whole text": (["ab"], "", 0, 2),
    "one character of three tokens": (["€"], "abcdef", 0, 9),
    "around a hidden token": (["gh"], "abcdef€", 0, 12),
    "the first to be complete": (["bcdef", "cd"], "ab", 1, 4),
    "after a false start": (["abcx", "bcd"], "a", 1, 4),
}


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("case", STOP_STRINGS.values(), ids=STOP_STRINGS)
def test_a_stop_string_ends_the_text(engine, case, keep):
    strings, before, index, count = case
    output = engine.generate(START, max_tokens=50, stop_strings=strings, keep_stop_text=keep)
    assert ending(output) == (Finish.STOPPED, before + strings[index] * keep, -1, index)
    assert output.tokens == SCRIPT[:count]


def test_a_stop_string_is_not_matched_against_the_prompt(engine):
    output = engine.generate(encode("abc"), max_tokens=3, stop_strings=["ab", "cd"])
    assert ending(output) == (Finish.LENGTH, "def", -1, -1)


def test_text_held_back_for_a_stop_string_comes_out_at_the_end(engine):
    assert engine.generate(START, max_tokens=4, stop_strings=["cde"]).text == "abcd"
    assert engine.generate(START, max_tokens=50, stop_strings=["ijk"]).text == "abcdef€ghij"


@pytest.mark.parametrize("count", [7, 8])
def test_a_limit_inside_a_character_leaves_valid_text(engine, count):
    assert engine.generate(START, max_tokens=count).text == tiny_tokenizer().decode(SCRIPT[:count])


def streamed(engine, **sampling):
    """Reads the request after every step, while another one's callback holds the engine."""
    views = []
    with ThreadPoolExecutor(1) as reader:
        engine.pause()
        request = engine.submit(START, max_tokens=50, top_logprobs=2, **sampling)
        pacer = engine.submit(
            START,
            max_tokens=50,
            notify=lambda: views.append(reader.submit(request.so_far).result()),
        )
        engine.resume()
        pacer.result()
    return views, request.result()


@pytest.mark.parametrize(("stop", "text"), [("f€g", "abcde"), ("def€x", "abcdef€ghij")])
def test_a_stream_only_grows_and_never_shows_a_piece_of_the_stop(engine, stop, text):
    views, whole = streamed(engine, stop_strings=[stop])
    assert whole == engine.generate(START, max_tokens=50, top_logprobs=2, stop_strings=[stop])
    assert whole.text == text
    assert any(view.tokens and view.finish == Finish.UNFINISHED for view in views)
    for view in views:
        count = len(view.tokens)
        assert text.startswith(view.text)
        assert view.tokens == whole.tokens[:count]
        assert view.logprobs.tobytes() == whole.logprobs[:count].tobytes()
        assert view.top.tobytes() == whole.top[:count].tobytes()
        assert view.text.startswith("abc"[:count]), "text that can't begin the stop is not held"


@pytest.mark.parametrize(
    "stops", [{}, {"stop_tokens": encode("j")}, {"stop_strings": ["ij"]}], ids=str
)
def test_nothing_stops_a_sample_before_min_tokens(engine, stops):
    unhindered = engine.generate(encode("h"), max_tokens=40, **stops)
    assert unhindered.finish == Finish.STOPPED and len(unhindered.tokens) <= 4
    assert len(engine.generate(encode("h"), max_tokens=40, min_tokens=9, **stops).tokens) >= 9
    assert engine.generate(encode("h"), max_tokens=40, min_tokens=2, **stops) == unhindered


def test_the_end_token_is_sampled_as_soon_as_min_tokens_allows(engine):
    output = engine.generate(START, max_tokens=40, min_tokens=3, logit_bias={END: 100.0})
    assert output.tokens == [*SCRIPT[:3], END]
