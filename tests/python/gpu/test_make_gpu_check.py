"""`make gpu-check` keeps to its time, loses no result, and passes nothing that did not run."""

import os
import re
import shutil
import signal
import subprocess
import sys

import gpu_check
import pytest
import stages
from stages import Job, Outcome, Part, Run, Stage
from support.gpus import hip_stand_in, stand_in
from support.mpi import is_running
from support.native import BUILD, ROOT


def part(name, *scripts, **options):
    jobs = [Job(f"{name}{index}", ["sh", "-c", each]) for index, each in enumerate(scripts)]
    return Part(name, lambda: jobs, **options)


def outcomes(run):
    return {name: verdict.outcome for name, verdict in run.verdicts.items()}


def check(logs, *words, **variables):
    command = [sys.executable, ROOT / "tools" / "gpu_check.py", *words]
    variables = os.environ | {"LOGS": str(logs)} | variables
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def test_a_failure_stops_only_what_needs_it(tmp_path, capsys):
    first = [part("bad", "true", "echo FAILED: word 7; seq 99; exit 3"), part("good", "true")]
    second = [part("after_bad", "true", needs=["bad"]), part("after_good", "true", needs=["good"])]
    second += [part("after_unchosen", "true", needs=["other"]), part("empty")]
    third = [part("after_that", "true", needs=["after_bad"])]
    third += [Part("missing", lambda: [Job("missing", [tmp_path / "no-program"])])]
    run = Run(tmp_path, 600)
    run.run_stages([Stage("one.log", 60, parts) for parts in (first, second, third)])
    assert set(run.unproved()) == {"bad", "after_bad", "empty", "after_that", "missing"}
    assert outcomes(run)["after_bad"] == outcomes(run)["after_that"] == Outcome.NOT_RUN
    shown = capsys.readouterr().out
    assert "1 of 2 passed, not bad1; see one.log\n    FAILED: word 7\n" in shown
    assert (tmp_path / "summary.log").read_text() == shown
    assert {"[bad1] 99", "[after_good0] $ sh -c true"} <= {
        *(tmp_path / "one.log").read_text().splitlines()
    }


def test_a_part_that_hangs_is_ended_with_its_children_and_holds_up_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "GRACE_SECONDS", 0.1)
    hanging = part("hangs", f"trap '' INT; sleep 600 & echo $! >{tmp_path}/pid; wait")
    run = Run(tmp_path, 600, patience=1)
    run.run_stages([Stage("a.log", 60, [hanging, part("quick", "true")])])
    assert list(outcomes(run).items()) == [("quick", Outcome.PASSED), ("hangs", Outcome.TIMED_OUT)]
    assert not is_running(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize(
    ("seconds", "limits"), [(1008, [700, 800, 1000]), (158, [100, 100, 150]), (12, [4, 4, 4])]
)
def test_a_stage_gets_what_the_later_ones_can_spare(tmp_path, monkeypatch, seconds, limits):
    monkeypatch.setattr(stages.time, "monotonic", lambda: 0)
    run, given = Run(tmp_path, seconds), []
    monkeypatch.setattr(run, "run_stage", lambda stage, limit: given.append(limit))
    run.run_stages([Stage("a.log", each, []) for each in (100, 100, 200)])
    assert given == limits


def test_a_part_with_no_time_left_does_not_pass(tmp_path):
    run = Run(tmp_path, 1)
    run.run_stages([Stage("a.log", 60, [part("late", "true")])])
    assert run.verdicts == {"late": (Outcome.NOT_RUN, "no time is left")}


KILLED = """
import sys
from pathlib import Path
from stages import *
quick = Part("quick", lambda: [Job("quick", ["true"])])
slow = Part("slow", lambda: [Job("slow", ["sh", "-c", "while echo 9 us; do sleep 0.1; done"])])
slow.echoes = True
Run(Path(sys.argv[1]), 600).run_stages([Stage("a.log", 60, [quick]), Stage("b.log", 60, [slow])])
"""


def test_a_run_that_is_killed_leaves_what_it_had_found(tmp_path):
    command = [sys.executable, "-c", KILLED, tmp_path]
    with subprocess.Popen(command, cwd=ROOT / "tools", stdout=subprocess.PIPE, text=True) as run:
        assert "9 us\n" in iter(run.stdout.readline, "")
        run.send_signal(signal.SIGKILL)
    assert re.search("passed +quick.*\n== slow.*\n9 us\n", (tmp_path / "summary.log").read_text())
    assert "[slow] 9 us" in (tmp_path / "b.log").read_text()


SAMPLES = """
import pytest
def test_fine(): pass
def test_pair(): pytest.skip("it needs two GPUs")
def test_lacking(): pytest.skip("this build has no MPI")
"""


@pytest.mark.parametrize(
    ("chosen", "verdict"),
    [
        ("fine or pair", (Outcome.PASSED, "1 passed, 1 skipped")),
        ("pair", (Outcome.INCOMPLETE, "1 skipped")),
        ("fine or lacking", (Outcome.INCOMPLETE, "1 passed, 1 skipped; this build has no MPI")),
    ],
)
def test_tests_that_were_skipped_for_a_lack_are_no_pass(tmp_path, chosen, verdict):
    (tmp_path / "tests" / "python" / "gpu").mkdir(parents=True)
    (tmp_path / "tests" / "python" / "gpu" / "test_gpu_sample.py").write_text(SAMPLES)
    tests = gpu_check.Parts(BUILD, stand_in=True).tests("sample", ["sample"], chosen, [])
    bare = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    (job,) = tests.jobs()
    said = subprocess.check_output(job.command, cwd=tmp_path, env=bare, text=True)
    assert tests.judge(said.splitlines()) == verdict


def test_every_part_is_in_the_manual_and_needs_only_earlier_ones():
    manual, earlier = (ROOT / "docs" / "gpu-backend.md").read_text(), set()
    all_stages = gpu_check.Parts(BUILD, stand_in=False).stages()
    for stage in all_stages:
        assert all(set(each.needs) <= earlier for each in stage.parts)
        earlier |= {each.name for each in stage.parts}
    assert [name for name in earlier if f"`{name}`" not in manual] == []
    assert len({stage.log for stage in all_stages}) <= 7


@pytest.mark.parametrize("device", ["cuda", "rocm"])
def test_without_a_gpu_nothing_is_begun(tmp_path, device):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}
    done = check(tmp_path / "logs", DEVICE=device, **hidden)
    assert (done.returncode, done.stdout) == (1, "") and "needs a GPU" in done.stderr
    assert not (tmp_path / "logs").exists()


def test_the_stand_in_is_never_taken_for_a_gpu(tmp_path):
    folder = os.path.dirname(stand_in()._name)
    done = check(tmp_path, "nccl", "--built", BUILD, LD_LIBRARY_PATH=folder, FAKE_GPUS="1")
    assert done.returncode == 1 and "STAND_IN=1" in done.stderr


@pytest.mark.unsanitized
def test_a_rehearsal_for_amd_has_its_own_parts_and_its_stand_in_is_no_gpu(tmp_path):
    folder = os.path.dirname(hip_stand_in()._name)
    done = check(tmp_path, "start", "nccl", "--stand-in", "--built", BUILD, DEVICE="rocm")
    assert done.returncode == 0 and "gfx942" in done.stdout, done.stdout + done.stderr
    assert "not one of" in check(tmp_path, "sanitizer", "--stand-in", DEVICE="rocm").stderr
    done = check(tmp_path, "nccl", DEVICE="rocm", LD_LIBRARY_PATH=folder, FAKE_GPUS="1")
    assert done.returncode == 1 and "STAND_IN=1" in done.stderr


def test_the_sanitizers_parts_are_rehearsed_only_if_it_has_read_their_options(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    parts = gpu_check.Parts(BUILD, stand_in=True)
    assert [job.name for job in parts.drill()] == ["bare drill"]
    assert parts.judge_sanitized([]).outcome == Outcome.INCOMPLETE


@pytest.mark.unsanitized
@pytest.mark.slow
def test_a_rehearsal_runs_the_benchmark_to_its_end_and_claims_nothing(tmp_path):
    stand_in()
    done = check(tmp_path, "start", "kernels", "sync", "benchmark", "--stand-in", "--built", BUILD)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout == (tmp_path / "summary.log").read_text()
    assert done.stdout.startswith(gpu_check.NOT_A_GPU) and "multiprocessors" in done.stdout
    assert not re.search("^(met|MISSED) ", done.stdout, re.M)
    wanted = ["as one graph", "experts down", "with top-p", "depth 32, batch 2", "one of 48 among"]
    wanted += ["reload from host", "int4, batch 2", "in transformers, on the device cpu"]
    wanted += ["drafts, batch 2", "Qwen3.5-35B-A3B", "GLM-4.7-Flash"]
    wanted += ["sync by NCCL", "sync by CUDA IPC"]
    assert [words for words in wanted if words not in done.stdout] == []
