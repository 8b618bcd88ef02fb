"""What every command of `berth` shares: usage, help and failures."""

import os
import re
import subprocess

import pytest
from support.checkpoints import write_json
from support.command import MOE, PATIENCE, berth, copy_of, start
from support.native import ROOT

COMMANDS = ["run", "check", "bench", "inspect", "download"]


def test_version_and_overview():
    assert re.fullmatch(r"berth \d+\.\d+\.\d+\n", berth("--version").stdout)
    overview = berth("--help").stdout
    assert all(f"\n  {command} " in overview for command in COMMANDS)
    assert berth(expect=2).stderr == berth("help").stdout == overview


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
        (["plan", "load.json"], "plan needs --ranks; see `berth plan --help`"),
        (["run", "a", "b"], 'unexpected argument "b"'),
        (["run", "m", "--thread=2"], "unknown flag --thread;"),
        (["run", "m", "--threads"], "--threads needs a value"),
        (["run", "m", "--raw=yes"], "--raw takes no value"),
        (["run", "m", "-p", ""], "--prompt is empty"),
        (["run", "m", "--dtype", "float64"], "must be one of auto|bfloat16|float16|float32"),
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
        (["run", "m", "--enable-eplb=no"], "--enable-eplb takes no value"),
        (["run", "m", "--update-timeout", "1"], "unknown flag --update-timeout"),
        (["run", "m", "--eplb-config.polic", "x"], "the key polic,"),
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


def test_download_prints_the_folder(moe):
    assert berth("download", moe).stdout == f"{moe}\n"
    assert berth("download", "--config-only", "--", moe).stdout == f"{moe}\n"
