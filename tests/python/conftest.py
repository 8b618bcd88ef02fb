"""Fixtures that several folders use."""

import contextlib
import gc
import itertools
import os
import shutil
from pathlib import Path

import huggingface_hub.errors
import pytest
from support.checkpoints import WEIGHTS_FILE, edit_json, read_tensors, write_tensors
from support.command import moe, reciter  # noqa: F401 (fixtures)
from support.completions import NAME, with_template
from support.gpus import gpu, on_gpu, with_nccl  # noqa: F401 (fixtures)
from support.hub_user import hub, user  # noqa: F401 (fixtures)
from support.models import Models
from support.native import ROOT
from support.quantized import Checkpoints
from support.rollouts import LONGEST
from support.senders import Checkpoint
from support.server import Server, serve  # noqa: F401 (a fixture)
from support.traffic import fresh, small_engine

pytest_plugins = ["support.selection", "support.watchdog"]


def pytest_configure():
    # For the scripts that tests start, as pyproject.toml's `pythonpath` is for the tests.
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # At the default of 700, collecting garbage is a quarter of the time to import torch.
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def trained_model():
    """Downloads 270 MB."""
    model, files = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "*.jinja", "model.safetensors"]
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=files))
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"{model} is not cached, and the Hub can't be reached")


@pytest.fixture(scope="session")
def public_data():
    """A folder of published configs, templates and tokenizers, which is not in the repository."""
    folder = Path(os.environ.get("BERTH_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("BERTH_TEST_DATA does not name a folder of published files")
    return folder


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def quantized(models, tmp_path_factory):
    return Checkpoints(models, tmp_path_factory.mktemp("quantized"))


@pytest.fixture(scope="session")
def model_a(models):
    return models(seed=0, dtype="bfloat16")


@pytest.fixture(scope="session")
def model_b(models):
    """Other weights for the same config."""
    return models(seed=1, dtype="bfloat16")


@pytest.fixture(scope="session")
def checkpoints(models, model_a, model_b):
    """A, B and a third of the same shape, in shards."""
    folders = model_a, model_b, models(seed=2, dtype="bfloat16")
    return [Checkpoint(name, folder) for name, folder in zip("abc", folders, strict=True)]


@pytest.fixture(scope="session")
def tensors_a(model_a):
    return read_tensors(model_a)


@pytest.fixture(scope="session")
def tensors_b(model_b):
    return read_tensors(model_b)


@pytest.fixture(scope="session")
def fresh_a(model_a):
    return fresh(model_a)


@pytest.fixture(scope="session")
def fresh_b(model_b):
    return fresh(model_b)


@pytest.fixture
def start():
    """Starts small engines that last as long as the test."""
    with contextlib.ExitStack() as stack:
        yield lambda folder, **options: stack.enter_context(small_engine(folder, **options))


@pytest.fixture
def altered(tmp_path):
    """Copies a model folder, with other tensors or other config keys if they are given."""
    numbers = itertools.count()

    def copy(source, tensors=None, **config):
        folder = shutil.copytree(source, tmp_path / f"copy-{next(numbers)}")
        if tensors is not None:
            write_tensors(folder / WEIGHTS_FILE, tensors)
        edit_json(folder / "config.json", **config)
        return folder

    return copy


@pytest.fixture(scope="session")
def long_model(model_a, tmp_path_factory):
    """`model_a`, with room for a request that outlasts a test."""
    folder = shutil.copytree(model_a, tmp_path_factory.mktemp("long") / "model")
    edit_json(folder / "config.json", max_position_embeddings=LONGEST)
    return folder


@pytest.fixture(scope="module")
def shared_server(model_a):
    """For tests that leave its state as they found it."""
    with Server(model_a) as server:
        yield server


@pytest.fixture(scope="session")
def chat_model(model_a, tmp_path_factory):
    """`model_a`, with a template that knows reasoning and tool calls."""
    return with_template(model_a, tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def chat_server(chat_model):
    """For tests that leave its state as they found it."""
    with Server(chat_model, "--served-model-name", NAME, "--trust-request-chat-template") as server:
        yield server
