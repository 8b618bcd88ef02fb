"""Each sender's own code sends the weights: its rendezvous, its packing, its pickles and its calls.

Beneath it are torch's real store and gloo, and the stand-ins for NCCL and for CUDA's handles.
"""

import asyncio
import sys
import types

import pytest
import torch
from support.checkpoints import buckets, fused
from support.own_code import (
    SGLANG,
    VLLM,
    engine_actor,
    free_port,
    module,
    one_process_group,
    own_code,
    sglang_serializer,
    share_through,
    skyrl_client,
    source,
    use_stand_in_nccl,
)
from support.weight_senders import (
    LOOPBACK,
    WITH_RELAY,
    checksum,
    condition,
    gpu_server,
    listing,
    logprobs,
    succeeds,
    to_torch,
)

pytestmark = [
    pytest.mark.stand_in,
    pytest.mark.filterwarnings("ignore:.*(exceeds buffer_size_bytes|use_libuv)"),
]

TRANSFER = "vllm.distributed.weight_transfer"
BUCKETS = "--weight-transfer-config", '{"packed_layout": "buckets"}'


def vllm_source(tensors):
    class Model:
        def named_parameters(self):
            return tensors.items()

    return module(f"{TRANSFER}.base").ModuleSource(Model())


@pytest.mark.parametrize(
    ("release", "packed", "flags"),
    [("0.36.0", False, ()), ("0.36.0", True, ()), ("0.34.0", True, BUCKETS)],
)
def test_vllms_nccl_engine(tiny, new, newer, release, packed, flags):
    tensors = to_torch(fused(new.arrays))
    with (
        own_code([source(f"vllm-{release}")], VLLM),
        gpu_server(tiny, *flags, ranks=2) as server,
        use_stand_in_nccl(3) as nccl,
    ):
        engines = module(f"{TRANSFER}.nccl_engine")
        group = {"master_address": LOOPBACK, "master_port": free_port(), "world_size": 3, "rank": 0}
        info = engines.NCCLTrainerInitInfo(**group, packed=packed, packed_buffer_size_bytes=20_001)
        client = module(f"{TRANSFER}.clients").HTTPVLLMWeightSyncClient(server.url)
        engine = engines.NCCLTrainerWeightTransferEngine.trainer_init(
            info, client=client, source=vllm_source(tensors)
        )
        engine.send_weights()
        assert checksum(server) == new.checksum and len(nccl.sizes) > 4
        tensors.update(to_torch(fused(newer.arrays)))
        engine.send_weights()  # which lists no names
        assert checksum(server) == newer.checksum


@pytest.mark.parametrize(
    ("release", "packed", "size"),
    [("0.36.0", False, 16), ("0.36.0", True, 20_001), ("0.34.0", True, 60_000)],
)
def test_vllms_ipc_engine(one, exporter, new, release, packed, size):
    with own_code([source(f"vllm-{release}")], VLLM) as patch:
        share_through(exporter, patch)
        engines = module(f"{TRANSFER}.ipc_engine")
        info = engines.IPCTrainerInitInfo(rank=0, packed=packed, packed_buffer_size_bytes=size)
        client = module(f"{TRANSFER}.clients").HTTPVLLMWeightSyncClient(one.url)
        engines.IPCTrainerWeightTransferEngine.trainer_init(
            info, client=client, source=vllm_source(new.tensors)
        ).send_weights()
    assert (checksum(one), exporter.unreleased()) == (new.checksum, 0)


def trl_client(patch, server, release):
    """TRL's client, imported anew as if that vLLM were installed."""
    utilities = pytest.importorskip("trl.import_utils")
    patch.setattr(utilities, "is_vllm_available", lambda min_version="0": release >= min_version)
    patch.setitem(sys.modules, "trl.generation.vllm_client", None)
    del sys.modules["trl.generation.vllm_client"]
    module("vllm.utils.network_utils").get_ip = lambda: LOOPBACK
    clients = module("trl.generation.vllm_client")
    return clients, clients.VLLMClient(server.url, group_port=free_port())


def test_trls_client_generates_and_gets_as_far_as_its_demand_for_cuda(shared_server):
    with own_code([source("vllm-0.36.0")], VLLM) as patch:
        _, client = trl_client(patch, shared_server, "0.36.0")
        found = client.generate([[1, 2, 3]], n=2, temperature=0, max_tokens=3)
        with pytest.raises(NotImplementedError, match="needs a CUDA device"):
            client.init_communicator("cpu")
    body = {"input_ids": [1, 2, 3], "sampling_params": {"temperature": 0, "max_new_tokens": 3}}
    assert found["completion_ids"] == [shared_server.post("/generate", body)["output_ids"]] * 2


@pytest.mark.parametrize("release", ["0.26.0", "0.36.0"])
def test_trls_client_syncs_if_it_is_told_that_it_has_cuda(two, new, release):
    with own_code([source(f"vllm-{release}")], VLLM) as patch, use_stand_in_nccl(3):
        clients, client = trl_client(patch, two, release)
        patch.setattr(torch.cuda, "set_device", lambda device: None)
        patch.setattr(clients.atexit, "register", lambda function: None)
        client.init_communicator(0)
        client.update_model_params(types.SimpleNamespace(named_parameters=new.tensors.items))
        client.close_communicator()
    assert checksum(two) == new.checksum


def test_prime_rls_sender(two, new):
    name, port = "prime_rl.transports.weights.nccl", free_port()
    roots = [source("prime-rl") / "src", source("vllm-0.26.0")]
    with own_code(roots, [*VLLM, name]), use_stand_in_nccl(3):
        body = {"host": LOOPBACK, "port": port, "rank_offset": 0, "inference_world_size": 2}
        call = two.send("POST", "/init_broadcaster", body)
        prime = module(name)
        sender = prime.NCCLWeightBroadcastSender(LOOPBACK, port, 0, 3, 0, 60)
        succeeds(call.response())
        prime.get_layer_prefix = lambda config: "model.layers."
        prime.get_max_layer_num = lambda tensors, prefix: 1
        prime.preprocess_layer_checkpoint = lambda model, layer, number: layer
        call = two.send("POST", "/update_weights", {"weight_dir": "step_1"})
        model = types.SimpleNamespace(config=None, state_dict=lambda: new.tensors)
        sender.broadcast_weights(model, 1)
        succeeds(call.response())
    assert checksum(two) == new.checksum


SKYRL = "skyrl.backends.skyrl_train"
SKYRL_OWN = [f"{SKYRL}.inference_servers.remote_inference_client"]
SKYRL_OWN += [
    f"{SKYRL}.weight_sync.{name}"
    for name in ("base", "transfer_strategy", "broadcast_strategy", "cuda_ipc_strategy")
]


def skyrl_chunks(tensors):
    for bucket in buckets(tensors, 8):
        yield types.SimpleNamespace(tensors=list(bucket.values()), **listing(bucket))


def test_skyrls_broadcast_sender(two, new):
    roots = [source("SkyRL"), source("vllm-0.26.0")]
    with own_code(roots, VLLM + SKYRL_OWN), use_stand_in_nccl(3), one_process_group():
        strategy = module(f"{SKYRL}.weight_sync.broadcast_strategy")
        group = {"master_addr": LOOPBACK, "master_port": free_port(), "rank_offset": 1}
        info = strategy.BroadcastInitInfo(**group, world_size=3, override_existing_receiver=True)
        body = {"init_info": info.to_api_payload()}
        call = two.send("POST", "/init_weight_transfer_engine", body)
        sender = strategy.BroadcastTransferStrategy.create_sender(info, skyrl_client(two))
        succeeds(call.response())
        asyncio.run(sender.send_chunks(skyrl_chunks(new.tensors), listing(new.tensors)))
    assert checksum(two) == new.checksum


def test_skyrls_ipc_sender(two, exporter, new):
    with own_code([source("SkyRL")], SKYRL_OWN) as patch, one_process_group():
        share_through(exporter, patch)
        strategy = module(f"{SKYRL}.weight_sync.cuda_ipc_strategy")
        strategy.str_to_torch_dtype = lambda name: torch.bfloat16
        info = strategy.CudaIpcInitInfo(model_dtype_str="bfloat16", override_existing_receiver=True)
        two.post("/init_weight_transfer_engine", {"init_info": info.to_api_payload()})
        sender = strategy.CudaIpcWeightTransferSender(info, skyrl_client(two))
        asyncio.run(sender.send_chunks(skyrl_chunks(new.tensors)))
    assert (checksum(two), exporter.unreleased()) == (new.checksum, 0)


@pytest.mark.parametrize("is_flattened", [False, True])
def test_sglangs_serializer(two, exporter, new, is_flattened):
    with own_code([source("sglang-1.0.1")], SGLANG) as patch:
        share_through(exporter, patch)
        with sglang_serializer(patch) as serializer:
            sent = list(new.tensors.items())
            if is_flattened:
                bucket = module(SGLANG[2]).FlattenedTensorBucket(named_tensors=sent)
                sent = {"flattened_tensor": bucket.get_flattened_tensor()}
                sent["metadata"] = bucket.get_metadata()
            body = {"serialized_named_tensors": [serializer.serialize(sent, output_str=True)]}
    two.post("/update_weights_from_tensor", body)
    assert (checksum(two), exporter.unreleased()) == (new.checksum, 0)


UPDATE = "slime.backends.megatron_utils.update_weight"
SLIME_ENGINE = "slime.backends.sglang_utils.sglang_engine"
SLIME = [f"{UPDATE}.update_weight_from_{each}" for each in ("distributed", "tensor")]
SLIME += [SLIME_ENGINE, "slime.ray.ray_actor", "slime.utils.distributed_utils"]
SLIME += ["slime.backends.megatron_utils.sglang"]


def test_colocated_slimes_send_function(two, exporter, new):
    with own_code([source("slime"), source("sglang-1.0.1")], SGLANG + SLIME) as patch:
        share_through(exporter, patch)
        with sglang_serializer(patch), one_process_group() as group:
            engine = engine_actor(module(SLIME_ENGINE).SGLangEngine, two)
            engine.pause_generation.remote().result()
            where = {"ipc_engine": engine, "ipc_gather_src": 0, "ipc_gather_group": group}
            for bucket in buckets(new.tensors, 8):
                calls, _ = module(SLIME[1])._send_to_colocated_engine(
                    list(bucket.items()), **where, weight_version=3
                )
                module("ray").get(calls)
            engine.continue_generation.remote().result()
    assert (checksum(two), condition(two)) == (new.checksum, ("serving", "3"))
    assert exporter.unreleased() == 0


def test_colocated_miless_updater(two, exporter, new):
    names = ["miles.backends.fsdp_utils.update_weight_utils"]
    names += ["miles.backends.sglang_utils.sglang_engine", "miles.ray.ray_actor"]
    with own_code([source("miles"), source("sglang-1.0.1")], SGLANG + names) as patch:
        share_through(exporter, patch)
        with sglang_serializer(patch), one_process_group() as group:
            engine = engine_actor(module(names[1]).SGLangEngine, two)
            updating = module(names[0])
            updating.get_gloo_group = lambda: group
            updating.get_param_transform = lambda *_: None
            updating.gather_full_param = lambda tensor, async_op: tensor
            updater = updating.UpdateWeightFromTensor(
                types.SimpleNamespace(update_weight_buffer_size=50_000),
                types.SimpleNamespace(state_dict=lambda: new.tensors),
            )
            updater.rollout_engines, updater._ipc_engine = [engine], engine
            updater._ipc_gather_src, updater._ipc_gather_group = 0, group
            updater.update_weights()
    assert (checksum(two), condition(two)) == (new.checksum, ("serving", "1"))
    assert exporter.unreleased() == 0


def test_slimes_send_functions_over_gloo_equal_a_fresh_start(serve, altered, tiny, new):
    with own_code([source("slime")], SLIME) as patch, one_process_group():
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        server = serve(tiny, "--tensor-parallel-size", 2, environment=WITH_RELAY)
        engines = [engine_actor(module(SLIME_ENGINE).SGLangEngine, server)]
        slime = module(SLIME[0])
        slime.accelerator.weight_update_backend.return_value = "gloo"
        slime._wrap_ipv6 = lambda address: address
        group = slime.connect_rollout_engines_from_distributed(None, "slime-pp_0", engines, [2])
        engines[0].pause_generation.remote().result()
        engines[0].flush_cache.remote().result()
        for bucket in buckets(new.tensors, 8):
            sent = list(bucket.items())
            slime.ray.get(
                slime.update_weights_from_distributed("slime-pp_0", group, 1, engines, sent)
            )
        slime.post_process_weights(False, True, engines)
        engines[0].continue_generation.remote().result()
        slime.disconnect_rollout_engines_from_distributed(None, "slime-pp_0", group, engines)
    assert (checksum(server), condition(server)) == (new.checksum, ("serving", "1"))
    assert logprobs(server) == logprobs(serve(altered(tiny, new.arrays)))
