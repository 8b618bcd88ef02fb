"""AReaL's own training engine and its client for SGLang, over gloo. Nothing of theirs is mocked."""

import json
import os
import subprocess
import sys

from support.own_code import free_port, source
from support.weight_senders import LOOPBACK, WITH_RELAY, checksum, logprobs

# It looks for this host's address by a route to the internet, so that alone is replaced.
TRAINER = """
import json, sys
import torch
import areal.utils.network
areal.utils.network.gethostip = lambda *_: "127.0.0.1"
from areal.api import FinetuneSpec, ModelAllocation, SaveLoadMeta, WeightUpdateMeta
from areal.api.cli_args import InferenceEngineConfig, OptimizerConfig, TrainEngineConfig
from areal.engine import fsdp_engine, sglang_remote

fsdp_engine.gethostip = areal.utils.network.gethostip
model, address, saved = json.loads(sys.argv[1])
names = {"experiment_name": "berth", "trial_name": "gloo"}
config = TrainEngineConfig(
    **names, path=model, backend="fsdp:d1", attn_impl="eager", dtype="bfloat16",
    optimizer=OptimizerConfig(lr=1e-2, warmup_steps_proportion=0),
)
trainer = fsdp_engine.FSDPEngine(config)
trainer.create_process_group()
trainer.initialize(None, FinetuneSpec(total_train_epochs=1, dataset_size=8, train_batch_size=1))
rollouts = sglang_remote.RemoteSGLangEngine(InferenceEngineConfig(**names, backend="sglang:d1t2"))
rollouts.initialize(addr=address)
meta = WeightUpdateMeta.from_fsdp_xccl(ModelAllocation.from_str("sglang:d1t2"), 0.05)
trainer.connect_engine(rollouts, meta)
for step in range(2):
    for parameter in trainer.model.parameters():
        parameter.grad = torch.randn_like(parameter)
    trainer.optimizer.step()
    trainer.update_weights(meta)
trainer.save(SaveLoadMeta(saved, "hf", False, trainer.tokenizer, None))
rollouts.destroy()
trainer.destroy()
"""


def test_areal_updates_a_server_until_it_equals_a_fresh_start(serve, tiny, tmp_path):
    paths = [str(source("areal-1.0.4")), os.environ.get("PYTHONPATH", "")]
    server = serve(tiny, "--tensor-parallel-size", 2, environment=WITH_RELAY)
    before = checksum(server)
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port()), "HF_HUB_OFFLINE": "1"}
    variables["PYTHONPATH"] = os.pathsep.join(paths)
    arguments = [str(tiny), f"{LOOPBACK}:{server.port}", str(tmp_path / "saved")]
    command = [sys.executable, "-c", TRAINER, json.dumps(arguments)]
    subprocess.run(command, env=os.environ | variables, cwd=tmp_path, check=True)

    fresh = serve(tmp_path / "saved", "--dtype", "bfloat16")
    assert before != checksum(server) == checksum(fresh)
    assert logprobs(server) == logprobs(fresh)
    assert server.log().count("POST /update_weights_from_distributed 200") > 4
