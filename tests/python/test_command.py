"""The `berth` command, run as a user runs it, on tiny models."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import tty

import numpy as np
import pytest
from native import COMMAND, ROOT
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

COMMANDS = ["run", "check", "bench", "inspect", "download"]
PROMISES = [
    "same_bits",
    "expert_is_one_thing",
    "one_way_in",
    "whole_or_refused",
    "one_address",
    "one_copy",
]
SMALL_SHAPE = ROOT / "bench" / "shapes" / "small-qwen3-moe"
SANITIZED = re.search(rb"__[amt]san_init", COMMAND.read_bytes()) is not None
# Python itself must run with the leak check off, but the command has no such excuse.
ENVIRONMENT = {**os.environ, "HF_HUB_OFFLINE": "1", "ASAN_OPTIONS": "detect_leaks=1"}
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


def berth(*arguments, expect=0, text=""):
    result = subprocess.run(
        [COMMAND, *map(str, arguments)],
        input=text,
        capture_output=True,
        encoding="utf-8",
        env=ENVIRONMENT,
        timeout=PATIENCE,
    )
    assert result.returncode == expect, result.stdout + result.stderr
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


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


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


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    config = write_json(folder / "config.json", MOE)
    script = ROOT / "bench" / "make_shape.py"
    subprocess.run([sys.executable, script, folder, "--config", config], check=True)
    write_byte_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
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


# ---- Usage


def test_version_and_overview():
    assert re.fullmatch(r"berth \d+\.\d+\.\d+\n", berth("--version").stdout)
    overview = berth("--help").stdout
    assert all(f"\n  {command} " in overview for command in COMMANDS)
    assert berth(expect=2).stderr == overview


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_in_the_help_is_in_the_reference(command):
    flags = re.findall(r"^  (?:-\w, )?(--[a-z-]+)", berth(command, "--help").stdout, re.MULTILINE)
    reference = (ROOT / "docs" / "commands.md").read_text()
    assert flags
    assert [flag for flag in flags if f"`{flag}" not in reference] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["fly"], 'unknown command "fly"'),
        (["run"], "run needs a MODEL"),
        (["run", "a", "b"], 'unexpected argument "b"'),
        (["run", "m", "--thread=2"], "unknown flag --thread;"),
        (["run", "m", "--threads"], "--threads needs a value"),
        (["run", "m", "--raw=yes"], "--raw takes no value"),
        (["run", "m", "-p", ""], "--prompt is empty"),
        (["run", "m", "--dtype", "float"], "must be one of auto|bfloat16|float16|float32"),
        (["run", "m", "--seed", str(1 << 64)], "--seed is"),
        (["run", "m", *["--stop", "x"] * 257], "--stop is given more than 256 times"),
        *[
            (["run", "m", "--threads", number], f'--threads is "{number}"')
            for number in ["0", "-1", "+2", " 2", "2x", "2.0", "1025", "", str((1 << 64) + 2)]
        ],
        *[
            (["run", "m", f"--top-p={number}"], f'--top-p is "{number}"')
            for number in ["nan", "1.5", "0", "-0.1", "0x1p-1", "1e", "1e999", ""]
        ],
        (["check", "m", "--eplb-config", "{"], "--eplb-config is not a JSON object"),
        (["check", "m", "--eplb-config", '{"num_redundant": 1}'], "the key num_redundant,"),
        (["check", "m", "--eplb-config", '{"num_redundant_experts": -1}'], "is -1"),
        (["check", "m", "--eplb-config", '{"window_size": 0}'], "window_size is 0"),
        (["check", "m", "--eplb-config", '{"step_interval": 1.5}'], "step_interval is 1.5"),
        (["run", "m", "--rank-timeout", "0"], '--rank-timeout is "0"'),
        (["inspect", "m", "--ranks", "1025"], '--ranks is "1025"'),
        (["bench", "m", "--only", "decode,fly"], '--only is "fly"'),
        (["bench", "m", "--batches", "1,,2"], '--batches is ""'),
        (["bench", "m", "--batches", "1," * 16 + "1"], "more than 16 sizes"),
        (["download", "m", "--\x1b[2J"], "unknown flag --?[2J"),
    ],
)
def test_bad_usage_names_its_cause(arguments, cause):
    result = berth(*arguments, expect=2)
    assert result.stdout == ""
    assert result.stderr.startswith("berth: ") and cause in result.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_a_missing_folder_is_named(command, tmp_path):
    assert str(tmp_path / "absent") in berth(command, tmp_path / "absent", expect=1).stderr


@pytest.mark.parametrize("command", ["run", "check", "bench"])
def test_a_bad_model_is_refused_by_name(command, moe, tmp_path):
    folder = copy_of(moe, tmp_path)
    os.truncate(folder / "model.safetensors", (folder / "model.safetensors").stat().st_size - 1)
    assert "model.safetensors" in berth(command, folder, expect=1).stderr
    write_json(folder / "config.json", MOE | {"model_type": "mamba"})
    assert "mamba" in berth(command, folder, expect=1).stderr


def test_lost_output_is_a_failure(reciter):
    for arguments in [["--version"], ["run", reciter, "-p", "hi"]]:
        with open("/dev/full", "w") as full:
            process = start(*arguments, stdout=full, stderr=subprocess.PIPE)
        assert b"standard output" in process.communicate(timeout=PATIENCE)[1]
        assert process.returncode == 1


# ---- download and inspect


def test_download_prints_the_folder(moe):
    assert berth("download", moe).stdout == f"{moe}\n"
    assert berth("download", "--config-only", "--", moe).stdout == f"{moe}\n"


def test_inspect_needs_only_the_config(moe, tmp_path):
    write_json(tmp_path / "config.json", MOE)
    found = berth_json("inspect", tmp_path)
    assert found["supported"] and found["fits"]
    assert (found["family"], found["layers"], found["experts"]) == ("qwen3_moe", 2, 6)
    stored = (moe / "model.safetensors").read_bytes()
    assert found["parameters"] == (len(stored) - 8 - int.from_bytes(stored[:8], "little")) // 2
    assert found["total_bytes"] == sum(found[f"{x}_bytes"] for x in ["weights", "kv", "scratch"])
    assert re.search(r"^fits here +yes", berth("inspect", tmp_path).stdout, re.MULTILINE)


def test_engine_flags_reach_the_engine(moe):
    chosen = {
        "threads": 3,
        "kernels": "reference",
        "dtype": "float16",
        "kv_cache_dtype": "float32",
        "max_total_tokens": 1024,
        "max_model_len": 300,
        "max_num_seqs": 5,
        "max_num_batched_tokens": 40,
    }
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in chosen.items()]
    flags += ["--device", "cpu", "--eplb-config", '{"num_redundant_experts": 3}']
    found = berth_json("inspect", moe, *flags)
    assert {key: found[key] for key in chosen} == chosen
    assert found["expert_slots"] == 9


VLLM_CONFIG = {
    "window_size": 50,
    "step_interval": 70.0,
    "num_redundant_experts": 2,
    "log_balancedness": True,
    "log_balancedness_interval": 1,
    "use_async": False,
    "policy": "default",
    "communicator": None,
}
SGLANG_FLAGS = ["--ep-num-redundant-experts", 3, "--eplb-rebalance-num-iterations", 40]


@pytest.mark.parametrize(
    ("flags", "window", "interval", "slots"),
    [
        ([], 1000, 0, 6),
        (["--enable-eplb"], 1000, 3000, 6),
        (["--enable-eplb", "--eplb-config", json.dumps(VLLM_CONFIG)], 50, 70, 8),
        (["--eplb-config", json.dumps(VLLM_CONFIG)], 50, 0, 8),
        ([*SGLANG_FLAGS, "--enable-eplb"], 40, 40, 9),
        (["--enable-eplb", *SGLANG_FLAGS, "--eplb-config", '{"window_size": 9}'], 9, 40, 9),
    ],
)
def test_balancing_flags_are_spelled_as_in_vllm_and_sglang(moe, flags, window, interval, slots):
    found = berth_json("inspect", moe, *flags)
    assert (found["window_size"], found["step_interval"]) == (window, interval)
    assert found["expert_slots"] == slots


def test_inspect_describes_one_of_several_ranks(moe):
    alone, shared = berth_json("inspect", moe), berth_json("inspect", moe, "--ranks", 4)
    assert (shared["ranks"], shared["expert_slots"]) == (4, 8)
    spared = MOE["num_hidden_layers"] * (6 - 2) * alone["expert_bytes"]
    assert alone["weights_bytes"] - shared["weights_bytes"] == pytest.approx(spared, abs=4096)
    assert re.search(r"^ranks +4, each .* 2 slots", berth("inspect", moe, "--ranks=4").stdout, re.M)


def test_check_starts_from_a_placement_or_a_load(moe, tmp_path):
    def redundant(document):
        path = write_json(tmp_path / "experts.json", document)
        drill = berth_json("check", moe, "--init-expert-location", path)
        return drill["promises"][1]["figures"]["redundant_experts"]

    assert redundant({"physical_to_logical_map": [[5, 4, 3, 2, 1, 0, 0, 0, 1]] * 2}) == 3
    assert redundant({"logical_count": [[9, 1, 1, 1, 1, 1]] * 2}) == 2


def test_inspect_says_why_a_model_is_not_supported(tmp_path):
    write_json(tmp_path / "config.json", MOE | {"model_type": "mamba"})
    found = berth_json("inspect", tmp_path, expect=1)
    assert not found["supported"] and "mamba" in found["reason"]


def test_a_model_that_does_not_fit_is_described_but_not_run(tmp_path):
    huge = {"hidden_size": 16384, "moe_intermediate_size": 16384, "num_experts": 256}
    write_json(tmp_path / "config.json", MOE | huge | {"num_hidden_layers": 100})
    assert not berth_json("inspect", tmp_path)["fits"]
    assert "memory" in berth("bench", tmp_path, "--load-format", "dummy", expect=1).stderr


# ---- run


def prompt_lengths(stderr):
    return [int(count) for count in re.findall(r"\[prompt: (\d+) tokens", stderr)]


def test_run_answers_through_the_template(reciter):
    result = berth("run", reciter, "-p", "hi", "--system", "Be brief")
    assert result.stdout == "wxyz\n"
    assert prompt_lengths(result.stderr) == [len("system:Be brief;user:hi;v")]
    assert "tokens/s" in result.stderr.splitlines()[-1]


def test_run_completes_plain_text(reciter, tmp_path):
    assert berth("run", reciter, "--raw", "-p", "rst").stdout == "uvwxyz\n"
    folder = copy_of(reciter, tmp_path)
    write_json(folder / "tokenizer_config.json", {"eos_token": "<end>"})
    assert berth("run", folder, "-p", "rst").stdout == "uvwxyz\n"
    assert prompt_lengths(berth("run", folder, text="w\nx\n").stderr) == [1, len("wxyz\nx")]


def test_run_stops_where_it_is_told(reciter):
    alphabet = ["run", reciter, "--raw", "-p", "a"]
    assert berth(*alphabet, "--max-tokens", 3).stdout == "bcd\n"
    assert berth(*alphabet, "--stop", "xy", "--stop", "ghi").stdout == "bcdef\n"


def test_a_message_that_is_not_utf_8_is_called_so(moe):
    assert (
        "message is not UTF-8: it has byte 0xE9"
        in berth("run", moe, "-p", "caf\udce9", expect=1).stderr
    )


def test_sampling_follows_the_model_until_a_flag_is_given(moe, tmp_path):
    def answer(folder, *flags):
        return berth("run", folder, "-p", "hi", "--max-tokens", 40, *flags).stdout

    suggesting = copy_of(moe, tmp_path)
    write_json(suggesting / "generation_config.json", {"do_sample": True, "temperature": 1.5})
    greedy, drawn = answer(moe), answer(suggesting, "--seed", 1)
    assert len({greedy, drawn, answer(suggesting, "--seed", 2)}) == 3
    assert answer(moe, "--seed", 1, "--temperature", 1.5) == drawn
    for flag in ["--temperature=0", "--top-k=1", "--top-p=1e-6", "--min-p=1"]:
        assert answer(suggesting, flag) == greedy
    for flag in ["--repetition-penalty=0.1", "--presence-penalty=-2", "--frequency-penalty=-2"]:
        assert answer(moe, flag) != greedy


def test_a_piped_chat_keeps_its_history(reciter):
    result = berth("run", reciter, text="one\n\ntwo\r\n")
    assert result.stdout == "wxyz\nwxyz\n"
    assert prompt_lengths(result.stderr) == [
        len("user:one;v"),
        len("user:one;assistant:wxyz;user:two;v"),
    ]


def test_a_full_context_forgets_turns_but_not_the_system(reciter):
    result = berth("run", reciter, "--system", "S", "--max-model-len", 64, text="one\n" * 4)
    assert result.stdout == "wxyz\n" * 4
    assert result.stderr.count("forgot the oldest 1 turn") == 2
    one_turn = len("system:S;user:one;assistant:wxyz;user:one;v")
    assert prompt_lengths(result.stderr)[1:] == [one_turn] * 3


def test_the_end_of_the_context_is_reported(reciter):
    result = berth("run", reciter, "--raw", "-p", "0", "--max-total-tokens", 128)
    assert "lowered from 262144 to 128" in result.stderr and "cut off" in result.stderr
    assert result.stdout == ("0123456789" * 13)[1:128] + "\n"
    result = berth("run", reciter, "--raw", "-p", "a" * 32, "--max-model-len", 32, expect=1)
    assert "the prompt has 32 tokens" in result.stderr and "lowered" not in result.stderr


def test_run_needs_a_tokenizer(tmp_path):
    write_json(tmp_path / "config.json", MOE)
    result = berth("run", tmp_path, "--load-format", "dummy", "-p", "hi", expect=1)
    assert "tokenizer.json" in result.stderr


def test_a_model_cannot_command_the_terminal(reciter):
    arguments = ["run", reciter, "--raw", "-p", "~"]
    piped = start(*arguments, stdout=subprocess.PIPE)
    assert piped.communicate(timeout=PATIENCE)[0].decode() == "\x1b]\x07\n\x9b\rZ\n"

    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    assert start(*arguments, stdout=theirs).wait(PATIENCE) == 0
    os.write(theirs, b"$")
    shown = b""
    while not shown.endswith(b"$"):
        shown += os.read(ours, 100)
    os.close(ours)
    os.close(theirs)
    assert shown.decode() == "\ufffd]\ufffd\n\ufffdZ\n$"


def test_control_c_ends_an_answer_and_control_d_the_chat(reciter):
    ours, theirs = pty.openpty()
    chat = start("run", reciter, "--raw", stdin=theirs, stdout=subprocess.PIPE, bufsize=0)
    os.write(ours, b"0\n")
    assert chat.stdout.read(1) == b"1"
    chat.send_signal(signal.SIGINT)
    os.write(ours, b"w\n\x04")
    assert re.fullmatch(rb"\d*\nxyz\n", chat.communicate(timeout=PATIENCE)[0])
    assert chat.returncode == 0
    os.close(ours)
    os.close(theirs)


def test_control_c_ends_a_script(reciter):
    process = start("run", reciter, "--raw", "-p", "0", stdout=subprocess.PIPE)
    assert process.stdout.read(1) == b"1"
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=PATIENCE)
    assert process.returncode == -signal.SIGINT


# ---- check


def verdicts(drill):
    return {entry["promise"]: entry["verdict"] for entry in drill["promises"]}


def all_held(**exceptions):
    memory = {"one_copy": "skipped"} if SANITIZED else {}
    return dict.fromkeys(PROMISES, "held") | memory | exceptions


def test_check_holds_every_promise(moe):
    drill = berth_json("check", moe)
    assert drill["passed"] and verdicts(drill) == all_held()
    figures = {entry["promise"]: entry["figures"] for entry in drill["promises"]}
    assert figures["same_bits"]["cached_tokens"] > 0
    assert figures["expert_is_one_thing"]["redundant_experts"] == 2
    assert figures["one_way_in"]["tensors_changed"] == 9 + 3 * MOE["num_experts"]
    assert figures["one_way_in"]["digest"] != figures["one_way_in"]["changed_digest"]
    greedy = berth("run", moe, "-p", drill["question"], "--max-tokens", 64)
    assert drill["answer"].replace("\r\n", "\n").replace("\r", "\n") + "\n" == greedy.stdout


@pytest.mark.parametrize(
    "flags",
    [
        ["--load-format", "dummy", "--threads", 1, "--no-enable-prefix-caching"],
        ["--dtype", "float16", "--max-num-seqs", 1, "--max-total-tokens", 128],
        ["--kernels", "reference", "--eplb-config", '{"num_redundant_experts": 0}'],
    ],
)
def test_check_holds_under_other_flags(moe, flags):
    assert verdicts(berth_json("check", moe, *flags)) == all_held()


def test_check_prints_a_line_for_each_promise_of_a_dense_model(tmp_path):
    write_json(tmp_path / "config.json", DENSE)
    output = berth("check", tmp_path, "--load-format", "dummy").stdout
    lines = re.findall(r"^(held|broken|skipped) +(.*)", output, re.MULTILINE)
    expected = all_held(expert_is_one_thing="skipped")
    assert [verdict for verdict, _ in lines] == list(expected.values())
    assert "no experts" in lines[1][1]
    assert ("not measurable" if SANITIZED else "peak memory") in lines[5][1]


def test_check_fails_when_new_weights_change_nothing(reciter):
    drill = berth_json("check", reciter, expect=1)
    assert not drill["passed"] and drill["answer"] == "wxyz"
    assert verdicts(drill) == all_held(expert_is_one_thing="skipped", one_way_in="broken")
    assert "still those of the old weights" in drill["promises"][2]["summary"]


def test_check_allows_for_the_format_of_the_files(reciter):
    """This config names no format, so `inspect` can't know it."""
    drill = berth_json("check", reciter, expect=1)
    assert drill["dtype"] == "float32"
    assert (
        drill["weights_bytes"] == berth_json("inspect", reciter, "--dtype=float32")["weights_bytes"]
    )


def test_check_needs_room_for_its_probe(moe):
    assert "the drill needs" in berth("check", moe, "--max-model-len", 32, expect=1).stderr


# ---- bench


def test_bench_reports_every_phase(moe):
    found = berth_json("bench", moe, "--repeats", 1, "--prefill", 40)
    assert found["prefill"]["tokens"] == 40
    assert [(run["batch"], run["tokens"]) for run in found["decode"]] == [
        (1, 128),
        (8, 128),
        (32, 119),
    ]
    for run, unit in [(found["prefill"], "flops"), (found["decode"][0], "bytes")]:
        share = run[f"{unit}_per_second"] / run[f"peak_{unit}_per_second"]
        assert run["share_of_peak"] == pytest.approx(share, rel=1e-4)
    assert found["reload"].keys() == {"seconds", "memcpy_seconds", "times_memcpy"}
    assert len(found["sleep"]) == 5
    if SANITIZED:
        assert "not measurable" in found["memory"]["skipped"]
    else:
        # The gibibyte on which bandwidth is measured must not be counted.
        assert found["memory"]["asleep_bytes"] <= found["memory"]["peak_bytes"]
        assert found["memory"]["peak_bytes"] <= found["memory"]["allowed_bytes"]


def test_the_hash_of_bench_follows_the_weights_alone(moe):
    def logprobs_hash(*flags):
        phase = ["--only", "decode", "--batches", 3, "--decode", 5, "--repeats", 2]
        found = berth_json("bench", moe, *phase, *flags)
        assert not found.keys() & {"memory", "prefill", "reload", "sleep"}
        return found["logprobs_hash"]

    assert logprobs_hash("--threads", 1) == logprobs_hash("--threads", 2)
    assert logprobs_hash("--load-format", "dummy") != logprobs_hash()


def test_bench_prints_a_table(moe):
    flags = ["--only=sleep,reload,prefill", "--prefill=9", "--repeats=1", "--load-format=dummy"]
    labels = re.findall(r"^(.+?)  ", berth("bench", moe, *flags).stdout, re.MULTILINE)
    assert labels == [
        "prefill 9",
        "reload",
        "sleep, level 1",
        "sleep, level 2",
        "hash of the logprobs",
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--only=prefill", "--prefill=4096"], "--prefill is 4096"),
        (["--only=decode", "--batches=8", "--max-num-seqs=4"], "--batches has 8"),
        (["--only=decode", "--batches=64", "--max-total-tokens=256"], "room for 4 tokens"),
        (["--only=decode", "--depth=4095"], "--depth 4095 needs room for 4097"),
    ],
)
def test_bench_refuses_sizes_that_do_not_fit(moe, flags, cause):
    assert cause in berth("bench", moe, *flags, expect=1).stderr
