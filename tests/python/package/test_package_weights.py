"""load_weights takes a trainer's tensors as they are, and an update is whole or refused."""

import tracemalloc
import weakref
from collections.abc import Mapping

import berth
import numpy as np
import pytest
from berth import _tensors
from support.checkpoints import EMBEDDING, NORM, buckets, fused, spoiled, widened
from support.models import libraries
from support.package import KINDS, condition, equals_fresh, opened
from tqdm import tqdm


@pytest.fixture(scope="module", params=KINDS)
def shared(request, model_a):
    with opened(request.param, model_a) as llm:
        yield llm


@pytest.fixture
def llm(shared, model_a, monkeypatch):
    monkeypatch.setattr(_tensors, "PIECE_BYTES", 4096)  # so that tiny tensors are cut too
    shared.reload_weights(model_a, "a")
    return shared


@pytest.fixture(scope="module")
def floats_b(tensors_b):
    return {name: widened(array) for name, array in fused(tensors_b).items()}


def as_bfloat16(array):
    torch, _ = libraries()
    return torch.tensor(array).bfloat16()


class Foreign:
    """Speaks only DLPack, as it was before version 1."""

    def __init__(self, tensor):
        self.tensor, self.__dlpack_device__ = tensor, tensor.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()


class OnDevice:
    """Stands in for a GPU's tensor: it gives nothing but copies of small parts, on request."""

    def __init__(self, tensor):
        self.tensor, self.shape = tensor, tuple(tensor.shape)

    def __getitem__(self, index):
        return OnDevice(self.tensor[index])

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, max_version, dl_device, copy):
        assert dl_device == (1, 0) and copy and self.tensor.nbytes <= _tensors.PIECE_BYTES
        return self.tensor.clone().__dlpack__(max_version=max_version)


class OpaqueOnDevice(Foreign):
    """Has no shape and can't be indexed, which DLPack does not ask for."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, max_version, dl_device=None, copy=None):
        return (self.tensor.clone() if copy else self.tensor * 0).__dlpack__()


FORMS = {
    "numpy": lambda array: array,
    "numpy by columns": np.asfortranarray,
    "numpy backwards": lambda array: array[::-1].copy()[::-1],
    "bfloat16": as_bfloat16,
    "strided bfloat16": lambda array: as_bfloat16(np.repeat(array, 2, -1))[..., 1::2],
    "negated view": lambda array: as_bfloat16(-array)._neg_view(),
    "foreign": lambda array: Foreign(as_bfloat16(array.T.copy()).permute(*range(array.ndim)[::-1])),
    "device": lambda array: OnDevice(as_bfloat16(array)),
    "opaque": lambda array: OpaqueOnDevice(as_bfloat16(array)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_tensor_equals_a_fresh_start(llm, floats_b, fresh_b, form):
    llm.sleep(level=2)
    llm.wake_up()
    weights = {name: FORMS[form](array) for name, array in floats_b.items()}
    assert llm.load_weights(weights, "b") == len(weights)
    assert condition(llm) == ("serving", "b", 0) and equals_fresh(llm, fresh_b)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_trainers_model_loads_as_it_is(kind, tied, models, start):
    first, second = (models(seed=seed, tie_word_embeddings=tied) for seed in (0, 1))
    model = libraries()[1].AutoModelForCausalLM.from_pretrained(second)
    with opened(kind, first) as llm:
        for weights in model.state_dict().items(), model.named_parameters():
            llm.sleep(level=2)
            llm.load_weights(weights)
            assert llm.digest() == start(second).digest()


def test_a_quantized_checkpoints_own_tensors_load(quantized, start):
    from safetensors.torch import load_file

    first, second = (quantized("fp8 block", side).folder for side in (0, 1))
    weights = load_file(second / "model.safetensors")
    assert any(tensor.dtype.itemsize == 1 for tensor in weights.values())
    for kind in KINDS:
        with opened(kind, first) as llm:
            llm.load_weights(weights)
            assert llm.digest() == start(second).digest()


class Lazy(Mapping):
    def __init__(self, pairs, names):
        self.pairs, self.names = pairs, names

    def __getitem__(self, name):
        return next(self.pairs)[1]

    def __iter__(self):
        return iter(self.names)

    def __len__(self):
        return len(self.names)


@pytest.mark.parametrize("wrapper", ["none", "progress bar", "mapping"])
def test_an_iterator_may_reuse_its_memory_and_nothing_is_kept(llm, floats_b, fresh_b, wrapper):
    most_held = wrapper == "progress bar"  # its own loop holds the last pair
    room, lent = np.empty(max(array.size for array in floats_b.values()), np.float32), []

    def gathered():
        for name, array in floats_b.items():
            assert sum(reference() is not None for reference in lent) <= most_held
            room[: array.size] = array.ravel()
            box = [room[: array.size].reshape(array.shape)]
            lent.append(weakref.ref(box[0]))
            yield name, box.pop()

    pairs = gathered()
    llm.load_weights({"none": pairs, "mapping": Lazy(pairs, floats_b)}.get(wrapper, tqdm(pairs)))
    assert equals_fresh(llm, fresh_b)


@pytest.mark.parametrize("kind", KINDS)
def test_no_tensor_is_copied_whole(kind, model_a, altered, monkeypatch):
    monkeypatch.setattr(_tensors, "PIECE_BYTES", 2**15)
    array = np.ones((2**13, 77), np.float32)
    tensor = as_bfloat16(array)
    assert (
        _tensors.TensorSource(EMBEDDING, tensor).address(_tensors.Device.CPU) == tensor.data_ptr()
    )
    with opened(kind, altered(model_a, vocab_size=2**13), load_format="dummy") as llm:
        for given in array, np.asfortranarray(array), tensor.T.contiguous().T:
            tracemalloc.start()
            llm.load_weights({EMBEDDING: given}, partial=True)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < given.nbytes / 4


def bad_tensors():
    torch, _ = libraries()
    freed, hollow, shrunk = torch.ones(100)[23:], torch.ones(77), torch.ones(77)
    for tensor, size in (freed, 0), (hollow, 0), (shrunk, 76 * 4):
        tensor.untyped_storage().resize_(size)
    sharded = type("DTensor", (), {"full_tensor": None})()
    return [
        (np.ones(78, np.float32), "the shape"),
        (np.ones((1, 1, 1, 1, 77), np.float32), "the shape"),
        (np.ones(0, np.float32), "the shape"),
        (np.ones(77), "float64"),
        (np.ones(77, ">f4"), ">f4"),
        (np.ones(77, np.int32), "I32"),
        (torch.ones(77, dtype=torch.bool), "bool"),
        (torch.ones(77, device="meta"), "can't be read"),
        (torch.ones(77).to_sparse(), "can't be read"),
        (shrunk, "needs 308 bytes, but its storage has 304"),
        (freed, "offloaded"),
        (torch.ones(0), "the shape"),
        (Foreign(hollow), "no memory"),
        ([1.0] * 77, "a list"),
        (sharded, "full_tensor"),
    ]


def test_a_bad_tensor_anywhere_in_a_state_dict_leaves_the_old_weights(llm, floats_b, fresh_a):
    cases = [(NORM, tensor, words) for tensor, words in bad_tensors()]
    cases += [(name, floats_b[NORM], "not a tensor|NUL") for name in ("other", NORM + "\0")]
    for name, tensor, words in cases:
        with pytest.raises(berth.InvalidError, match=words):
            llm.load_weights((floats_b | {name: tensor}).items(), "never")
    with pytest.raises(berth.InvalidError, match="given twice"):
        llm.load_weights([*floats_b.items(), (NORM, floats_b[NORM])])
    with pytest.raises(berth.InvalidError, match="printable"):
        llm.load_weights(floats_b, "")
    with pytest.raises(berth.InvalidError, match="used up"):
        llm.load_weights(iter([]), "never")
    assert condition(llm) == ("serving", "a", 0) and equals_fresh(llm, fresh_a)


def test_buckets_are_one_update(llm, floats_b, fresh_b):
    with llm.update("b"):
        for bucket in buckets(floats_b, 10):
            llm.load_weights(bucket)
            assert condition(llm)[:2] == ("updating", "a")
    assert condition(llm) == ("serving", "b", 0) and equals_fresh(llm, fresh_b)


def test_a_client_cant_publish_the_half_of_anothers_update(serve, model_a, floats_b, fresh_b):
    url = serve(model_a).url
    first, second = berth.RemoteLLM(url), berth.RemoteLLM(url)
    with first.update("b"):
        with pytest.raises(berth.ConflictError, match="another client"):
            second.load_weights({NORM: floats_b[NORM]})
        for version in "never", None:
            with pytest.raises(berth.ConflictError, match="no update is open"):
                second.finish_weight_update(version)
        first.load_weights(floats_b)
    assert condition(second) == ("serving", "b", 0) and equals_fresh(second, fresh_b)


@pytest.mark.parametrize("late", ["bucket", "finish", "version", "abandon"])
def test_a_slow_client_cant_touch_what_replaced_its_update(serve, model_a, floats_b, fresh_b, late):
    url = serve(model_a).url
    slow, other = berth.RemoteLLM(url), berth.RemoteLLM(url)
    slow.start_weight_update("never")
    other.abandon_weight_update()
    with other.update("b"):
        other.load_weights(floats_b)
        if late == "abandon":
            slow.abandon_weight_update()
        else:
            with pytest.raises(berth.ConflictError, match="has ended"):
                if late == "bucket":
                    slow.load_weights({NORM: -floats_b[NORM]})
                else:
                    slow.finish_weight_update("never" if late == "version" else None)
        assert other.status().state == "updating"
    assert condition(other) == ("serving", "b", 0) and equals_fresh(other, fresh_b)


def test_a_failed_bucket_holds_up_neither_requests_nor_the_next_update(llm, floats_b, fresh_b):
    llm.start_weight_update()
    with pytest.raises(berth.InvalidError, match="not a DLPack tensor"):
        llm.load_weights({NORM: "text"})
    assert condition(llm) == ("serving", "a", 0)
    with llm.update("b"):
        llm.load_weights(floats_b)
    assert equals_fresh(llm, fresh_b)


def test_a_finish_that_is_lost_on_its_way_leaves_no_update_open(llm, monkeypatch):
    def lose(update):
        raise TimeoutError

    monkeypatch.setattr(llm, "_finish", lose)
    with pytest.raises(TimeoutError), llm.update("never"):
        pass
    assert condition(llm) == ("serving", "a", 0)


def test_a_bad_version_at_the_finish_loses_nothing(llm, floats_b):
    llm.start_weight_update()
    llm.load_weights(floats_b)
    with pytest.raises(berth.InvalidError, match="printable"):
        llm.finish_weight_update("\n")
    llm.finish_weight_update("b")
    assert condition(llm) == ("serving", "b", 0)
    with pytest.raises(berth.ConflictError, match="no update is open"):
        llm.finish_weight_update("c")


def test_an_exception_abandons_the_update(llm, floats_b, fresh_b):
    def dying():
        yield NORM, floats_b[NORM]
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        llm.load_weights(dying(), "never")
    assert condition(llm) == ("incomplete", "a", 1)
    with pytest.raises(berth.IncompleteError, match=NORM):
        llm.generate([1], use_tqdm=False)
    llm.load_weights(floats_b)
    assert equals_fresh(llm, fresh_b)


@pytest.mark.parametrize("spoil", [spoiled, np.float64], ids=["by the engine", "before it"])
def test_a_refusal_that_is_ignored_cant_publish_half_a_model(llm, floats_b, spoil):
    with pytest.raises(berth.ConflictError, match=NORM), llm.update("never"):
        llm.load_weights({EMBEDDING: floats_b[EMBEDDING]})
        with pytest.raises(berth.InvalidError):
            llm.load_weights({NORM: spoil(floats_b[NORM])})
        with pytest.raises(berth.ConflictError):
            llm.load_weights(floats_b)
    assert condition(llm)[:2] == ("incomplete", "a")
