"""Runs the `berth` command as a user does, and makes tiny models for it."""

import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.checkpoints import write_json
from support.native import COMMAND, LEAK_CHECK, ROOT, SANITIZED

PROMISES = [
    "same_bits",
    "expert_is_one_thing",
    "one_way_in",
    "whole_or_refused",
    "one_address",
    "one_copy",
]
SMALL_SHAPE = ROOT / "bench" / "shapes" / "small-qwen3-moe"
# Python itself must run with the leak check off, but the command has no such excuse.
ENVIRONMENT = {**os.environ, "HF_HUB_OFFLINE": "1"} | LEAK_CHECK
PATIENCE = 120

END = 256
MOE = json.loads((SMALL_SHAPE / "config.json").read_text()) | {
    "vocab_size": 257,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 16,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
}
DENSE = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": 128,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "max_position_embeddings": 1 << 18,
    "tie_word_embeddings": False,
    "eos_token_id": END,
}
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}v"


def berth(*arguments, expect=0, text="", **options):
    """`expect` is the exit status, or a tuple of those that will do."""
    result = subprocess.run(
        [COMMAND, *map(str, arguments)],
        input=text,
        capture_output=True,
        encoding="utf-8",
        env=ENVIRONMENT,
        timeout=PATIENCE,
        **options,
    )
    assert result.returncode in np.atleast_1d(expect), result.stdout + result.stderr
    assert "Sanitizer" not in result.stderr and "runtime error" not in result.stderr
    return result


def berth_json(*arguments, expect=0):
    output = berth(*arguments, "--json", expect=expect).stdout
    return json.loads(output, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def start(*arguments, **streams):
    """Ctrl-C reaches the command even if the tests run as a background job, which ignores it."""
    return subprocess.Popen(
        [COMMAND, *map(str, arguments)],
        env=ENVIRONMENT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **streams,
    )


def write_byte_tokenizer(folder):
    """A token's id is its byte."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(byte): byte for byte in visible}
    vocabulary |= {chr(256 + index): byte for index, byte in enumerate(hidden)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"eos_token": "<end>", "chat_template": TEMPLATE})


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    config = write_json(folder / "config.json", MOE)
    script = ROOT / "bench" / "make_shape.py"
    subprocess.run([sys.executable, script, folder, "--config", config], check=True)
    write_byte_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    """A model whose layer does nothing, and whose head names a fixed successor for each token:
    letters run to "z" and end, digits go round for ever, and "~" starts terminal commands."""
    successors = {byte: byte + 1 for byte in b"abcdefghijklmnopqrstuvwxy012345678"}
    successors |= {ord("z"): END, ord("9"): ord("0")}
    hostile = "~\x1b]\x07\n\x9b\rZ".encode()
    successors |= dict(zip(hostile, [*hostile[1:], END], strict=True))

    embedding = np.random.default_rng(0).choice(np.float32([-1, 1]), size=(257, 128))
    head = np.zeros_like(embedding)
    for token, successor in successors.items():
        head[successor] += embedding[token]
    tensors = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{norm}.weight"] = np.ones(128, np.float32)
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"]:
        tensors[f"model.layers.0.{name}_proj.weight"] = np.zeros((16, 128), np.float32)
    for name in ["self_attn.o", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj.weight"] = np.zeros((128, 16), np.float32)

    folder = tmp_path_factory.mktemp("reciter")
    save_file(tensors, folder / "model.safetensors")
    write_json(folder / "config.json", DENSE)
    write_byte_tokenizer(folder)
    return folder


def copy_of(model, tmp_path):
    return shutil.copytree(model, tmp_path / "copy")


def verdicts(drill):
    return {entry["promise"]: entry["verdict"] for entry in drill["promises"]}


def all_held(**exceptions):
    memory = {"one_copy": "skipped"} if SANITIZED else {}
    return dict.fromkeys(PROMISES, "held") | memory | exceptions
