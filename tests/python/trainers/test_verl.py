"""The verl adapter, called in the order in which verl calls it, among stand-ins."""

import asyncio
from types import SimpleNamespace as Record

import numpy as np
import pytest
from berth import ConflictError, IncompleteError, InvalidError
from support.trainer_stand_ins import Actor, VerlWorker, adapter, verl_modules
from support.trainers import (
    EXACT,
    PROMPT,
    fresh_sample,
    fresh_start,
    in_a_loop,
    torch_weights,
    until,
)

PROCESSED = {"logprobs_mode": "processed_logprobs", "temperature": 0.7, "top_k": 20}
REQUEST = {"temperature": 0.7, "top_p": 1.0, "top_k": 20, "logprobs": True}
CONFIG = {
    "tensor_model_parallel_size": 1,
    "data_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "dtype": "bfloat16",
    "load_format": "dummy",
    "quantization": None,
    "gpu_memory_utilization": 0.5,
    "max_model_len": None,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 64,
    "enable_prefix_caching": True,
    "logprobs_mode": "processed_logprobs",
    "enable_rollout_routing_replay": True,
    "engine_kwargs": {"berth": EXACT},
    "free_cache_engine": True,
    "prompt_length": 8,
    "response_length": 16,
    "repetition_penalty": 1.0,
    "ignore_eos": False,
    "seed": 42,
    "checkpoint_engine": Record(update_weights_bucket_megabytes=1 / 16),
}


@pytest.fixture
def verl(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    with adapter("verl", verl_modules()) as module:
        yield module


class Job:
    """A replica and its worker, found by the name "berth"."""

    async def start(self, verl, folder, replica=(), **changes):
        config, model = Record(**CONFIG | changes), Record(local_path=folder)
        path = verl._ROLLOUT_REGISTRY["berth", "async"]
        assert path.startswith("berth.trainers.verl.")
        self.rollout = getattr(verl, path.split(".")[-1])(config, model, None)
        kind = verl.RolloutReplicaRegistry.get("berth")()
        replica = kind(self.rollout.replica_rank, config, model, **dict(replica))
        await replica.launch_servers()
        (self.server,) = replica.servers
        self.llm = self.server.target.engine.llm
        return self

    async def send(self, weights, step):
        await self.rollout.resume(tags=["weights"])
        await self.rollout.update_weights(
            iter(weights), peft_config=None, base_sync_done=True, global_steps=step
        )
        await self.rollout.resume(tags=["kv_cache"])

    def generate(self, prompt=PROMPT, name="a", **sampling):
        reply = self.server.generate.remote(
            request_id=name, prompt_ids=prompt, sampling_params=REQUEST | sampling, image_data=None
        )
        return asyncio.ensure_future(reply)

    async def drawn(self):
        reply = await self.generate(seed=5)
        return reply.token_ids, reply.log_probs


def in_one_buffer(weights):
    """Each tensor overwrites the last, as those of a checkpoint engine do."""
    buffer = weights[0][1].new_empty(max(tensor.numel() for _, tensor in weights))
    for name, tensor in weights:
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)


@in_a_loop
async def test_each_step_of_the_hybrid_cycle_equals_a_fresh_start(verl, model_a, model_b):
    job = await Job().start(verl, model_a)
    for step, model in enumerate([model_a, model_b, model_a]):
        await job.server.sleep.remote()
        assert job.llm.status().weights_bytes == job.llm.status().kv_bytes == 0
        await job.send(in_one_buffer(torch_weights(model)), step)
        reply = await job.generate(seed=5)
        fresh = fresh_sample(model, **PROCESSED, return_routed_experts=True)
        assert (reply.token_ids, reply.stop_reason) == (fresh.token_ids, "completed")
        assert reply.log_probs == fresh.token_logprobs.tolist()
        assert np.array_equal(reply.routed_experts, fresh.routed_experts)
        assert reply.extra_fields["global_steps"] == step
        assert job.llm.status().weight_version == str(step)


@in_a_loop
async def test_a_replicas_first_worker_sends_for_all_four(verl, model_a, model_b, monkeypatch):
    monkeypatch.setenv("RANK", "4")
    workers = [Actor(VerlWorker(device=device)) for device in "4567"]
    sizes = {"tensor_model_parallel_size": 2, "data_parallel_size": 2}
    job = await Job().start(verl, model_a, {"workers": workers}, **sizes)
    (options,) = verl.ray.started
    assert options["runtime_env"]["env_vars"] == {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}
    assert (options["name"], job.llm.status().ranks) == ("berth_server_1", 4)
    await job.send(torch_weights(model_b), 1)

    monkeypatch.setenv("RANK", "7")
    other, gathered = (
        verl.BerthRollout(job.rollout.config, None, None),
        iter(torch_weights(model_a)),
    )
    await other.update_weights(gathered, global_steps=2)
    await other.release()
    assert (other.replica_rank, list(gathered)) == (1, [])
    assert await job.drawn() == fresh_start(model_b, **PROCESSED)


@in_a_loop
async def test_a_standalone_update_aborts_rollouts_and_holds_new_ones(verl, long_model, model_b):
    job = await Job().start(verl, long_model, {"rollout_mode": "standalone"})
    await job.server.sleep.remote()
    running = job.generate(seed=5, max_new_tokens=2000, ignore_eos=True)
    await until(lambda: job.llm.status().kv_tokens_used > 16)
    await job.server.abort_all_requests.remote(reject_request=False)
    cut = await running
    whole = fresh_start(long_model, **PROCESSED, max_tokens=len(cut.token_ids), ignore_eos=True)
    assert cut.stop_reason == "aborted" and (cut.token_ids, cut.log_probs) == whole

    held = asyncio.ensure_future(job.drawn())
    await until(lambda: job.llm.status().waiting)
    await job.server.release_kv_cache.remote()
    assert job.llm.status().asleep == ["kv_cache"]
    await job.rollout.update_weights(torch_weights(model_b), global_steps=1)
    await job.server.resume_kv_cache.remote()
    await job.server.resume_generation.remote()
    assert await held == fresh_start(model_b, **PROCESSED)

    await job.server.abort_all_requests.remote(reject_request=True)
    assert (await job.generate()).stop_reason == "aborted"
    await job.server.resume_generation.remote()
    assert (await job.generate()).stop_reason == "completed"


@in_a_loop
async def test_random_or_half_written_weights_never_answer(verl, model_a, model_b):
    job = await Job().start(verl, model_a)
    weights = torch_weights(model_b)
    with pytest.raises(ConflictError, match=weights[0][0]):
        await job.send(weights[1:], 0)
    with pytest.raises(IncompleteError):
        await job.generate()

    def dying():
        yield from weights[:-1]
        raise MemoryError

    await job.send(torch_weights(model_a), 1)
    with pytest.raises(ConflictError, match=weights[0][0]):  # nor is it left as it was
        await job.send(weights[1:], 2)
    assert job.llm.status().weight_version == "1"
    await job.send(torch_weights(model_a), 1)
    with pytest.raises(MemoryError):
        await job.send(dying(), 2)
    with pytest.raises(IncompleteError):
        await job.generate()
    await job.send(weights, 2)
    assert await job.drawn() == fresh_start(model_b, **PROCESSED)


@in_a_loop
async def test_requests_that_wait_leave_calls_free_for_the_resume(verl, model_a):
    job = await Job().start(verl, model_a, {"max_concurrency": 16 + 2}, load_format="auto")
    await job.server.abort_all_requests.remote()
    *held, third = (job.generate() for _ in range(3))
    assert (await asyncio.wait_for(third, 10)).stop_reason == "aborted"
    await job.server.resume_generation.remote()
    replies = await asyncio.gather(*held, job.generate(), job.generate())
    assert [reply.stop_reason for reply in replies] == ["completed"] * 4


@in_a_loop
async def test_samples_with_one_id_differ_and_another_run_repeats_them(verl, model_a):
    async def run(**changes):
        job = await Job().start(verl, model_a, load_format="auto", **changes)
        return [tuple((await job.generate(name=name)).token_ids) for name in "aab"]

    samples = await run()
    assert len(set(samples)) == 3 and samples == await run() != await run(seed=43)


@in_a_loop
async def test_a_request_takes_its_length_from_the_config(verl, model_a):
    job = await Job().start(verl, model_a, load_format="auto", ignore_eos=True)
    assert len((await job.generate()).token_ids) == 16
    later_turn = await job.generate([1] * 20, logprobs=False)
    assert (len(later_turn.token_ids), later_turn.log_probs) == (4, None)


@in_a_loop
async def test_what_berth_lacks_is_refused_by_name(verl, model_a):
    with pytest.raises(InvalidError, match="on 2 hosts"):
        await Job().start(verl, model_a, {"workers": [Actor(VerlWorker(node)) for node in "ab"]})
    with pytest.raises(InvalidError, match="reward or teacher"):
        await Job().start(verl, model_a, {"is_teacher_model": True})
    with pytest.raises(InvalidError, match="gpu_memory_utilization"):
        await Job().start(verl, model_a, gpu_memory_utilization=2)
    job = await Job().start(verl, model_a, load_format="auto")
    with pytest.raises(InvalidError, match="lora.merge"):
        await job.rollout.update_weights([], peft_config={"r": 8})
    with pytest.raises(InvalidError, match="delta_flush"):
        await job.rollout.update_weights([], wire_format="delta_flush")
    with pytest.raises(InvalidError, match="image_data"):
        await job.server.generate.remote(PROMPT, REQUEST, "a", image_data=[b"picture"])
    assert await job.drawn() == fresh_start(model_a, **PROCESSED)
