"""One table of engine options serves the command line and the package."""

import ctypes
import json
import math
import re

import numpy as np
import pytest
from berth import LLM, InvalidError
from berth._library import listed_by
from berth._options import EngineOptions
from support.checkpoints import write_json
from support.command import berth
from support.native import BerthError, Status, abi, call, library

OPTIONS = listed_by("option", abi.Option)


def help_of(command):
    return berth(command, "--help").stdout


@pytest.mark.parametrize(
    ("command", "scopes"), [("run", ["ENGINE_FLAG"]), ("serve", ["ENGINE_FLAG", "SERVING_FLAG"])]
)
def test_the_help_lists_the_options_in_its_scopes(command, scopes):
    listed = set(re.findall(r"^  (--[\w.-]+)", help_of(command), re.M))
    for option in OPTIONS:
        if abi.OptionScope(option.scope).name in scopes:
            assert option.name.decode() in listed and option.help
        elif command == "run":
            assert option.name.decode() not in listed


def test_the_help_says_where_a_gpus_default_differs():
    entries = {entry.split()[0]: entry for entry in help_of("run").split("\n  --")}
    for name in "threads", "dtype", "max-total-tokens", "max-num-batched-tokens":
        assert "GPU" in entries[name].partition("(default:")[2], name


@pytest.mark.parametrize(
    ("keywords", "fields"),
    [
        ({"mem_fraction_static": np.float32(0.5)}, {"gpu_memory_utilization": 0.5}),
        ({"dtype": "half", "kv_cache_dtype": "float"}, {"dtype": 2, "kv_dtype": 3}),
        ({"load_format": "safetensors"}, {"dummy_weights": False}),
        ({"load_format": "dummy", "threads": np.int64(3)}, {"dummy_weights": True, "threads": 3}),
        ({"enable_prefix_caching": 0}, {"no_prefix_cache": True}),
        ({"enable_prefix_caching": True}, {"no_prefix_cache": False}),
        ({"update_timeout": math.inf}, {"update_idle_seconds": math.inf}),
        ({"frozen_tensors": "a*"}, {"frozen_tensor_count": 1}),
        ({"frozen_tensors": ("a*", "b*")}, {"frozen_tensor_count": 2}),
        ({"enable_eplb": True}, {"rebalance_steps": 3000}),
        ({"eplb_config": {"step_interval": 5}}, {"rebalance_steps": 0}),
        ({"eplb_config": {"window_size": np.int32(7), "policy": None}}, {"window_steps": 7}),
        (
            {"enable_eplb": True, "eplb_rebalance_num_iterations": 9},
            {"rebalance_steps": 9, "window_steps": 9},
        ),
        (
            {"ep_num_redundant_experts": 2, "eplb_config": {"num_redundant_experts": 1}},
            {"redundant_experts": 2},
        ),
        (
            {"speculative_config": {"method": "suffix", "num_speculative_tokens": 32, "other": 1}},
            {"speculation": abi.Speculation.SUFFIX, "speculative_tokens": abi.MAX_DRAFT_TOKENS},
        ),
        ({"speculative_config": {"method": "none"}}, {"speculation": abi.Speculation.NONE}),
        ({"speculative_config": {"method": "eagle3"}}, {"speculation": abi.Speculation.AUTO}),
        ({"compilation_config": object(), "hf_overrides": {}, "cpu_offload_gb": 0.0}, {}),
    ],
)
def test_a_keyword_sets_its_field(keywords, fields):
    args = EngineOptions(keywords)
    assert {name: getattr(args.options, name) for name in fields} == fields
    untouched = abi.Options()
    for name in {"threads", "dtype", "window_steps", "redundant_experts"} - fields.keys():
        assert getattr(args.options, name) == getattr(untouched, name)


def test_the_package_plans_for_a_recorded_load_as_the_planner_does(model_a, tmp_path):
    with LLM(model_a, threads=1, max_total_tokens=64) as llm:
        layers, experts = llm.placement().shape
    load = [
        [1000 if expert == layer else 1 for expert in range(experts)] for layer in range(layers)
    ]
    write_json(path := tmp_path / "load.json", {"logical_count": load})
    planned = json.loads(berth("plan", path, "--ranks=1", "--redundant=2").stdout)
    flags = {"init_expert_location": path, "ep_num_redundant_experts": 2}
    with LLM(model_a, threads=1, max_total_tokens=64, **flags) as llm:
        assert llm.placement().tolist() == planned["physical_to_logical_map"]


def test_a_bad_placement_file_is_refused_before_any_download(tmp_path):
    write_json(tmp_path / "map.json", {})
    with pytest.raises(InvalidError, match="neither a placement nor a load"):
        LLM(tmp_path / "absent", init_expert_location=tmp_path / "map.json")


def test_the_c_calls_refuse_an_unknown_name_and_an_old_struct():
    options, args = abi.Options(), ctypes.c_void_p()
    call("berth_args_open", ctypes.byref(options), ctypes.byref(args))
    with pytest.raises(BerthError, match="no option --thread") as caught:
        call("berth_args_set", args, b"--thread", b"1")
    library.berth_args_close(args)
    assert caught.value.status == Status.NOT_FOUND
    with pytest.raises(BerthError, match="older"):
        call("berth_args_open", ctypes.byref(abi.Options(size=16)), ctypes.byref(args))


@pytest.mark.parametrize(
    ("table", "model", "words"),
    [
        ({"placement": None}, {}, "either a placement or a load"),
        ({}, {"layers": abi.MAX_LAYERS + 1}, "at most 512 layers"),
        ({}, {"experts": 8193}, "at most 8192 slots"),
    ],
)
def test_an_impossible_table_or_model_is_not_fitted(table, model, words):
    row = np.zeros(1, np.int32)
    table = abi.ExpertTable(**{"rows": 1, "width": 1, "placement": row.ctypes.data} | table)
    info = abi.Info(**{"layers": 1, "experts": 1, "expert_slots": 1, "ranks": 1} | model)
    arguments = map(ctypes.byref, (table, info, ctypes.c_void_p()))
    with pytest.raises(BerthError, match=words):
        call("berth_expert_table_fit", *arguments)
