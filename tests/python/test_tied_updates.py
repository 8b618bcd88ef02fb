"""Tying is fixed at start: an update may bring a head, but only one equal to the embedding."""

import pytest
from checkpoints import EMBEDDING, HEAD, read_tensors, spoiled, without
from engine import State
from native import Status
from traffic import answers, condition, fresh, refused, update_in_buckets


@pytest.fixture
def tied(models):
    return [models(seed=seed, tie_word_embeddings=True) for seed in (0, 1)]


def with_head(tensors, head, place):
    return {"first": {HEAD: head} | tensors, "last": tensors | {HEAD: head}, "none": tensors}[place]


@pytest.mark.parametrize("place", ["first", "last", "none"])
def test_a_tied_model_takes_a_head_equal_to_its_embedding(start, altered, tied, place):
    tensors = read_tensors(tied[1])
    tensors = with_head(tensors, tensors[EMBEDDING], place)
    engines = [start(tied[0]) for _ in range(3)]
    engines[0].update_folder(altered(tied[1], tensors))
    engines[1].update(tensors)
    update_in_buckets(engines[2], tensors)
    assert [answers(engine) for engine in engines] == [fresh(tied[1])] * 3


@pytest.mark.parametrize("place", ["first", "last"])
def test_a_tied_model_takes_no_other_head(start, altered, tied, place):
    engine, tensors = start(tied[0]), read_tensors(tied[1])
    tensors = with_head(tensors, spoiled(tensors[EMBEDDING], 1.0), place)
    with refused(Status.INVALID, HEAD):
        engine.update_folder(altered(tied[1], tensors))
    with refused(Status.INVALID, HEAD):
        engine.update(tensors)
    assert answers(engine) == fresh(tied[0])

    with refused(Status.INVALID, HEAD):
        update_in_buckets(engine, tensors)
    assert condition(engine) == (State.INCOMPLETE, "default", len(tensors) - 1)
    engine.update(without(tensors, HEAD))
    assert answers(engine) == fresh(tied[1])


def test_a_wrong_head_alone_leaves_a_tied_model_serving(start, tied):
    engine, embedding = start(tied[0]), read_tensors(tied[0])[EMBEDDING]
    engine.begin()
    engine.update({HEAD: -embedding})
    with refused(Status.INVALID, HEAD):
        engine.finish("b")
    assert answers(engine) == fresh(tied[0])
