"""verl's own GRPO trainer, whole, with Berth as its rollout engine: `make test-trainers`."""

import importlib.util
import json

import pytest
from support.local_ray import local_ray
from support.trainers import EXACT, PROMPT, fresh_start, trainable

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="needs verl")

STEPS = 3
# The reward is where a test can step in. Each one moves the experts, while other rollouts go on.
REWARD = """
import ray
from support.trainers import shift_experts

def compute_score(solution_str, **others):
    server = ray.get_actor("berth_server_0")
    ranks, moved = ray.get(server.__ray_call__.remote(lambda own: shift_experts(own.engine.llm)))
    with open(__file__ + ".log", "a") as log:
        print(ranks, moved > 0, file=log)
    return sum(map(str.isalpha, solution_str)) / 10
"""


def settings(folder, model, mode, workers):
    """One replica spans all the workers' devices."""
    return {
        "algorithm.adv_estimator": "grpo",
        "data.train_files": folder / "prompts.jsonl",
        "data.val_files": folder / "prompts.jsonl",
        "data.train_batch_size": 4,
        "data.max_prompt_length": 16,
        "data.max_response_length": 16,
        "data.dataloader_num_workers": 0,
        "reward.custom_reward_function.path": folder / "reward.py",
        "reward.num_workers": 1,
        "actor_rollout_ref.model.path": model,
        "actor_rollout_ref.model.use_remove_padding": False,
        "actor_rollout_ref.model.enable_gradient_checkpointing": False,
        "+actor_rollout_ref.model.override_config.attn_implementation": "eager",
        "+actor_rollout_ref.model.override_config._experts_implementation": "eager",
        "actor_rollout_ref.actor.strategy": "fsdp2",
        "actor_rollout_ref.actor.use_torch_compile": False,
        "actor_rollout_ref.actor.fsdp_config.use_torch_compile": False,
        "+actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype": "fp32",
        "actor_rollout_ref.actor.optim.lr": 1e-2,
        "actor_rollout_ref.actor.ppo_mini_batch_size": 4,
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": 4,
        "actor_rollout_ref.actor.checkpoint.save_contents": "[hf_model]",
        "actor_rollout_ref.rollout.name": "berth",
        "actor_rollout_ref.rollout.tensor_model_parallel_size": workers,
        "actor_rollout_ref.rollout.dtype": "float32",
        **{f"+actor_rollout_ref.rollout.engine_kwargs.berth.{key}": EXACT[key] for key in EXACT},
        "actor_rollout_ref.rollout.n": 4,
        "actor_rollout_ref.rollout.full_determinism": mode == "colocate_async",
        "actor_rollout_ref.rollout.calculate_log_probs": True,
        "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu": 4,
        "actor_rollout_ref.rollout.agent.num_workers": 1,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        "trainer.v1.trainer_mode": mode,
        "trainer.device": "cpu",
        "trainer.n_gpus_per_node": workers,
        "trainer.logger": "[file]",
        "trainer.val_before_train": False,
        "trainer.total_training_steps": STEPS,
        "trainer.save_freq": STEPS,
        "trainer.default_local_dir": folder / "checkpoints",
    }


@pytest.mark.parametrize(("mode", "workers"), [("sync", 2), ("colocate_async", 1)])
def test_training_with_verl_equals_a_fresh_start(models, tmp_path, mode, workers):
    model = trainable(models(), tmp_path / "model")
    (tmp_path / "reward.py").write_text(REWARD)
    row = {"data_source": "letters", "reward_model": {"ground_truth": ""}}
    rows = [row | {"prompt": [{"role": "user", "content": f"Write {n}"}]} for n in range(16)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    environment = {
        "VERL_USE_EXTERNAL_MODULES": "support.verl_on_cpu,berth.trainers.verl",
        "VERL_ENGINE_DEVICE": "cuda",  # the name that verl's FSDP engine is registered under
        "VERL_FILE_LOGGER_PATH": str(tmp_path / "log.jsonl"),
        "TRANSFER_QUEUE_ENABLE": "1",
    }
    with local_ray(environment, num_gpus=workers) as ray:
        import hydra
        from verl.trainer.main_ppo import TaskRunnerV1

        chosen = settings(tmp_path, model, mode, workers)
        overrides = [f"{key}={value}" for key, value in chosen.items()]
        with hydra.initialize_config_module("verl.trainer.config", version_base=None):
            config = hydra.compose("ppo_trainer", overrides)
        runner = TaskRunnerV1.remote()
        ray.get(runner.run.remote(config))
        request = {"temperature": 1.0, "logprobs": True, "seed": 5}
        reply = ray.get(ray.get_actor("berth_server_0").generate.remote(PROMPT, request, "last"))

    saved = tmp_path / "checkpoints" / f"global_step_{STEPS}" / "actor" / "huggingface"
    trained = fresh_start(saved, logprobs_mode="processed_logprobs")
    assert trained != fresh_start(model, logprobs_mode="processed_logprobs")
    assert (reply.token_ids, reply.log_probs) == trained
    assert reply.extra_fields["global_steps"] == STEPS
    shifts = (tmp_path / "reward.py.log").read_text().splitlines()
    assert len(shifts) >= 16 * STEPS and set(shifts) == {f"{workers} True"}
    log = [json.loads(line)["data"] for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    # A prompt's samples differ, even where verl gives them all one request id.
    assert all(entry["critic/advantages/max"] > 0.1 for entry in log)
    gaps = [entry["training/rollout_probs_diff_max"] for entry in log]
    # The asynchronous trainer learns from rollouts of earlier steps.
    assert len(gaps) == STEPS and max(gaps if mode == "sync" else gaps[:1]) < 1e-4
