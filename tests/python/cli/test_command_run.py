"""`berth run`: prompts, chats and terminals."""

import os
import pty
import re
import signal
import subprocess
import tty

import tokenizers
from support.checkpoints import write_json
from support.command import (
    MOE,
    PATIENCE,
    berth,
    copy_of,
    start,
)
from support.completions import Scripted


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


def test_an_empty_template_is_blamed_and_not_the_prompt(reciter, tmp_path):
    folder = copy_of(reciter, tmp_path)
    (folder / "chat_template.jinja").touch()
    assert "chat template gives no text" in berth("run", folder, "-p", "hi", expect=1).stderr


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
    result = berth("run", reciter, text="\ufeffone\n\ntwo\r\n")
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


def test_run_gives_reasoning_and_answer_without_their_markup(tmp_path):
    script = ["<go>", "<|channel|>", "analysis<|message|>Hm<|end|>", "<|start|>"]
    scripted = Scripted(tmp_path, {"": [*script, "assistant<|channel|>final<|message|>Yes"]})
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens(["<go>", "<|channel|>", "<|start|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    turns = "{% for m in messages %}{{ m.thinking }}{{ m.content }}{% endfor %}"
    (scripted.folder / "chat_template.jinja").write_text(turns + "<|channel|><|message|><go>")
    result = berth("run", tmp_path, text="a\nb\n")
    assert result.stdout == "Yes\nYes\n" and "Hm\n\n[prompt" in result.stderr
    first, second = prompt_lengths(result.stderr)
    assert second - first == len("HmYesb")
