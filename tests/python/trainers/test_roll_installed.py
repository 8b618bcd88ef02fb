"""ROLL's own RLVR pipeline, whole, with Berth as its inference strategy: `make test-trainers`."""

import importlib.util
import json
import os

import pytest
from support import roll_on_cpu
from support.local_ray import local_ray
from support.trainers import EXACT, PROMPT, ROUND_SIZES, fresh_start, shift_experts, trainable

CHECKOUT = os.environ.get("BERTH_ROLL") and os.path.abspath(os.environ["BERTH_ROLL"])
pytestmark = pytest.mark.skipif(
    not (CHECKOUT and importlib.util.find_spec("ray")), reason="needs ROLL, in BERTH_ROLL"
)

STEPS = 3


def settings(folder, model):
    """The trainer shares two devices with the first engine, and broadcasts to the second's two."""
    engine = {"tensor_parallel_size": 2, "sleep_level": 2, "load_format": "dummy"}
    return {
        "pretrain": str(model),
        "output_dir": str(folder / "output"),
        "logging_dir": str(folder / "logs"),
        "checkpoint_config": {
            "type": "file_system",
            "output_dir": str(folder / "checkpoints"),
            "async_upload": False,
        },
        "track_with": "stdout",
        "max_steps": STEPS,
        "rollout_batch_size": 4,
        "num_return_sequences_in_group": 4,
        "prompt_length": 16,
        "response_length": 16,
        "adv_estimator": "grpo",
        "enable_old_logprobs_recompute": True,
        "init_kl_coef": 0.0,
        "model_update_buffer_size_mb": 1,
        "actor_train": {
            "model_args": {"dtype": "fp32", "attn_implementation": "sdpa"},
            "training_args": {"learning_rate": 1e-2, "per_device_train_batch_size": 8},
            "data_args": {
                "template": "native",
                "file_name": [str(folder / "prompts.jsonl")],
                "messages": "messages",
                "domain_interleave_probs": {"small": 1.0},
                "preprocessing_num_workers": 1,
            },
            "strategy_args": {
                "strategy_name": "fsdp2_train",
                "strategy_config": {
                    "param_dtype": "fp32",
                    "reduce_dtype": "fp32",
                    "save_only_model": True,
                },
            },
            "device_mapping": "[0, 1]",
        },
        "actor_infer": {
            "worker_cls": "berth.trainers.roll.BerthWorker",
            "model_args": {"dtype": "fp32"},
            "generating_args": {"max_new_tokens": 16, "temperature": 1, "top_p": 1, "top_k": -1},
            "strategy_args": {
                "strategy_name": "vllm",
                "strategy_config": EXACT | engine,
            },
            "device_mapping": "[0, 1, 2, 3]",
        },
        "rewards": {
            "small": {
                "worker_cls": "support.roll_reward.RewardWorker",
                "tag_included": ["small"],
                "world_size": 1,
            }
        },
    }


def shift_after_updates(ray, pipeline):
    """Gives a list, which gains what each engine said of each shift."""
    shifts, update = [], pipeline.model_update

    def update_and_shift(step):
        metrics = update(step)
        for engine in pipeline.actor_infer.workers:
            shift = engine.__ray_call__.remote(lambda own: shift_experts(own.strategy.model.llm))
            shifts.append(ray.get(shift))
        return metrics

    pipeline.model_update = update_and_shift
    return shifts


def test_training_with_roll_equals_a_fresh_start(models, tmp_path, monkeypatch):
    model = trainable(models(**ROUND_SIZES), tmp_path / "model")
    rows = [
        {"id": str(n), "tag": "small", "messages": [{"role": "user", "content": f"Write {n}"}]}
        for n in range(16)
    ]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(CHECKOUT)
    monkeypatch.setenv("PYTHONPATH", CHECKOUT, prepend=os.pathsep)
    options = {"runtime_env": {"worker_process_setup_hook": "support.roll_on_cpu.set_up"}}
    with local_ray({}, num_gpus=roll_on_cpu.DEVICES, namespace="roll", **options) as ray:
        roll_on_cpu.set_up()
        import dacite
        from roll.pipeline.rlvr.rlvr_config import RLVRConfig
        from roll.pipeline.rlvr.rlvr_pipeline import RLVRPipeline

        pipeline = RLVRPipeline(dacite.from_dict(RLVRConfig, settings(tmp_path, model)))
        shifts = shift_after_updates(ray, pipeline)
        pipeline.run()
        pipeline.model_update(STEPS)
        pipeline.actor_infer.load_states(blocking=True)
        request = {"rid": "a", "input_ids": PROMPT, "sampling_params": {"seed": 5, "logprobs": 0}}
        engines = pipeline.actor_infer.workers
        replies = ray.get([engine.generate_request.remote(request) for engine in engines])

    (saved,) = (tmp_path / "checkpoints").rglob("model.safetensors")
    trained = fresh_start(saved.parent)
    assert trained != fresh_start(model) and len(replies) == 2
    for reply in replies:
        assert (*reply["output_token_ids"], *reply["output_logprobs"]) == trained
    assert len(shifts) == 2 * (STEPS + 1) and all(ranks == 2 and moved for ranks, moved in shifts)
    log = pipeline.state.log_history
    ratios = [entry["actor/train_infer_ratio_token_mean@sum"] for entry in log]
    assert ratios == pytest.approx([1] * STEPS, abs=1e-4)
