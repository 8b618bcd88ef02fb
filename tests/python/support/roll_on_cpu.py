"""Fills the gaps in ROLL's CPU platform, far enough for its pipeline to train."""

import sys
import types
from unittest import mock

DEVICES = 4
COUNTERS = "memory_allocated memory_reserved max_memory_allocated max_memory_reserved"
COUNTERS += " device_memory_used reset_max_memory_allocated reset_max_memory_cached"
COUNTERS += " reset_peak_memory_stats empty_cache init"


def set_up():
    """Runs first in every process. Ray is told that it has GPUs, so ROLL places its workers."""
    import torch
    from roll.utils import network_utils

    network_utils.get_node_ip = lambda: "127.0.0.1"  # and not by a route to a public host
    from roll.platforms import CpuPlatform
    from roll.utils import send_recv_utils

    CpuPlatform.ray_device_key = "GPU"
    CpuPlatform.device_control_env_var = "CUDA_VISIBLE_DEVICES"
    CpuPlatform.ray_experimental_noset = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"
    CpuPlatform.device_count = lambda _: DEVICES
    CpuPlatform.random = types.SimpleNamespace(get_rng_state_all=torch.get_rng_state)
    for name in COUNTERS.split():
        setattr(CpuPlatform, name, lambda *_: 0)

    # A bucket goes by shared memory, where on a GPU it would go by CUDA IPC.
    send_recv_utils.monkey_patch_torch_reductions = lambda: None
    torch.multiprocessing.set_sharing_strategy("file_system")

    # ROLL's router takes its request format from the module of its vLLM strategy.
    for name in "", ".lora.request", ".sampling_params", ".inputs", ".utils":
        sys.modules[f"vllm{name}"] = mock.MagicMock(__spec__=mock.Mock(), RequestOutputKind=Kinds)
    sys.modules["roll.third_party.vllm"] = mock.MagicMock()


class Kinds:
    CUMULATIVE, FINAL_ONLY = 0, 2
