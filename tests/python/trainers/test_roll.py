"""The ROLL adapter, called in the order in which ROLL calls it, among stand-ins for ROLL."""

import asyncio
import pickle
from types import SimpleNamespace as Record

import pytest
from berth import ConflictError, IncompleteError, InvalidError
from support.models import END, libraries
from support.trainer_stand_ins import adapter, roll_modules
from support.trainers import EXACT, PROMPT, fresh_start, in_a_loop, torch_weights, trainable, until

SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.0}
ROUTERS = SAMPLING | {"max_tokens": 16, "stop_token_ids": [END, END], "n": 1, "stop": None}
ROUTERS |= {"logprobs": 0, "output_kind": object(), "include_stop_str_in_output": True}


@pytest.fixture
def roll():
    with adapter("roll", roll_modules(libraries()[0])) as module:
        yield module


@pytest.fixture(scope="module")
def model(long_model, tmp_path_factory):
    return trainable(long_model, tmp_path_factory.mktemp("roll") / "model")


async def started(roll, folder, colocated=True, name="vllm", lora=None, nodes=(0,), **flags):
    worker = roll.BerthWorker(
        Record(
            num_gpus_per_worker=len(nodes),
            resource_placement_groups=[{"node_rank": node} for node in nodes],
            model_args=Record(model_name_or_path=folder, dtype="bf16", lora_target=lora),
            strategy_args=Record(strategy_name=name, strategy_config=EXACT | flags),
        )
    )
    await worker.initialize(Record(seed=42, is_actor_infer_colocated=colocated))
    return worker.strategy


def request(strategy, name="a", **sampling):
    payload = {"rid": name, "input_ids": PROMPT, "sampling_params": ROUTERS | sampling}
    return asyncio.ensure_future(strategy.generate_request(payload))


async def drawn(strategy):
    reply = await request(strategy, seed=5)
    return *reply["output_token_ids"], *reply["output_logprobs"]


async def send_buckets(strategy, weights):
    for start in range(0, len(weights), 20):
        bucket = pickle.dumps({"bucket": weights[start : start + 20]})
        await strategy.update_parameter_in_bucket([bucket], is_lora=False)


@pytest.mark.parametrize("level", [1, 2])
@in_a_loop
async def test_each_step_of_the_colocated_cycle_equals_a_fresh_start(roll, model, model_b, level):
    strategy = await started(roll, model, sleep_level=level)
    for step, source in enumerate([model_b, model], 1):
        status = strategy.model.llm.status()
        assert (status.state, bool(status.missing_tensors)) == ("asleep", level == 2)
        await send_buckets(strategy, torch_weights(source))
        await strategy.process_weights_after_loading()
        await strategy.process_weights_after_loading()
        await strategy.load_states()
        assert await drawn(strategy) == fresh_start(source, **SAMPLING)
        assert strategy.model.llm.status().weight_version == str(step)
        await strategy.offload_states(include=roll.OffloadStateType.other_params)
        assert strategy.is_model_in_gpu
        await strategy.offload_states()


@in_a_loop
async def test_a_separate_engine_is_aborted_and_updated_by_broadcast(roll, model, model_b):
    strategy = await started(roll, model, colocated=False)
    running = request(strategy, "long", seed=5, max_tokens=2000, ignore_eos=True, stop_token_ids=[])
    await until(lambda: strategy.model.llm.status().kv_tokens_used > 16)
    await strategy.abort_requests(["long", "unknown"])
    cut = await running
    (tokens,) = cut["output_token_ids"]
    whole = fresh_start(model, **SAMPLING, max_tokens=len(tokens), ignore_eos=True)
    assert cut["finish_reasons"] == ["abort"] and (tokens, *cut["output_logprobs"]) == whole

    for name, tensor in torch_weights(model_b):
        roll.collective.sent.append(tensor)
        await strategy.broadcast_parameter([name], [tensor.dtype], [tensor.shape], "group")
    held = asyncio.ensure_future(drawn(strategy))
    await until(lambda: strategy.model.llm.status().waiting)
    await strategy.process_weights_after_loading()
    assert await held == fresh_start(model_b, **SAMPLING)


@in_a_loop
async def test_a_worker_of_three_devices_has_three_ranks_and_members(roll, model, model_b):
    recipe = {"tensor_parallel_size": 3, "data_parallel_size": 4, "optimization_level": 1}
    strategy = await started(roll, model, colocated=False, nodes=(0, 0, 0), **recipe)
    assert strategy.model.llm.status().ranks == 3
    await strategy.setup_collective_group("127.0.0.1", 1, 4, 7, "group")
    assert sorted(roll.collective.joined) == [4, 5, 6]
    for name, tensor in torch_weights(model_b):
        roll.collective.sent += [tensor] * 3
        await strategy.broadcast_parameter([name], [tensor.dtype], [tensor.shape], "group")
    await strategy.process_weights_after_loading()
    assert not roll.collective.sent and await drawn(strategy) == fresh_start(model_b, **SAMPLING)

    opened, bucket = [], {"bucket": torch_weights(model)}
    roll.MultiprocessingSerializer.deserialize = lambda handle: opened.append(handle) or bucket
    await strategy.update_parameter_in_bucket([b"0", b"1", b"2"])
    await strategy.process_weights_after_loading()
    assert len(opened) == 3 and await drawn(strategy) == fresh_start(model, **SAMPLING)


@in_a_loop
async def test_a_lost_bucket_fails_the_whole_update(roll, model, model_b):
    strategy = await started(roll, model, colocated=False)
    weights = torch_weights(model_b)
    await send_buckets(strategy, weights[:20])
    with pytest.raises(pickle.UnpicklingError):
        await strategy.update_parameter_in_bucket([b"\0"])
    with pytest.raises(ConflictError):
        await strategy.process_weights_after_loading()
    with pytest.raises(IncompleteError):
        await request(strategy)
    await send_buckets(strategy, weights)
    await strategy.process_weights_after_loading()
    assert await drawn(strategy) == fresh_start(model_b, **SAMPLING)


@pytest.mark.parametrize("load_format", ["dummy", "auto"])
@in_a_loop
async def test_a_tensor_that_was_never_sent_publishes_nothing(roll, model, model_b, load_format):
    strategy = await started(roll, model, load_format=load_format)
    (name, _), *others = torch_weights(model_b)
    await send_buckets(strategy, others)
    with pytest.raises(ConflictError, match=name):
        await strategy.process_weights_after_loading()
    await strategy.load_states()
    assert strategy.model.llm.status().weight_version == "default"
    with pytest.raises(IncompleteError):
        await request(strategy)


@in_a_loop
async def test_a_padded_batch_gets_each_prompts_own_answers(roll, model):
    torch, _ = libraries()
    strategy = await started(roll, model, colocated=False)
    padded = torch.tensor([PROMPT, [END] * 3 + PROMPT[:2]])
    batch = Record(
        batch={"input_ids": padded, "attention_mask": padded != END}, non_tensor_batch={}
    )
    long, short = (fresh_start(model, ids, temperature=0)[0] for ids in (PROMPT, PROMPT[:2]))
    stop = next(token for token in short if token not in long)
    short = short[: short.index(stop) + 1]
    config = SAMPLING | {"temperature": 0, "max_new_tokens": 16, "num_return_sequences": 2}
    config |= {"eos_token_id": [stop], "stop_strings": None}
    rows = (await strategy.generate(batch, config)).tolist()
    assert rows == [PROMPT + long] * 2 + [padded[1].tolist() + (short + [END] * 16)[:16]] * 2
    with pytest.raises(InvalidError, match="beam search"):
        await strategy.generate(batch, config | {"num_beams": 2})


@in_a_loop
async def test_what_berth_lacks_is_refused_by_name(roll, model):
    for word, changes in [
        ("lora_target", {"lora": "q_proj"}),
        ("strategy_name is sglang", {"name": "sglang"}),
        ("sleep_level", {"sleep_level": 3}),
        ("on 2 hosts", {"nodes": (0, 1)}),
    ]:
        with pytest.raises(InvalidError, match=word):
            await started(roll, model, **changes)
    strategy = await started(roll, model, colocated=False)
    with pytest.raises(InvalidError, match="LoRA"):
        await strategy.update_parameter_in_bucket([b""], is_lora=True)
    with pytest.raises(InvalidError, match="multi_modal_data"):
        await strategy.generate_request({"rid": "a", "multi_modal_data": {}})
    assert await drawn(strategy) == fresh_start(model, **SAMPLING)
