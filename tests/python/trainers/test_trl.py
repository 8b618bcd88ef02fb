"""The real GRPOTrainer on Berth: a short run of the example, judged as bench/rl.py judges it."""

import importlib
import sys
from functools import partial
from types import SimpleNamespace as Record

import berth
import pytest
from support.gpus import on_one_card
from support.models import libraries
from support.server import Server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing` is deprecated"),
]

SMALLER = {"hidden_size": 64, "num_hidden_layers": 2, "head_dim": 16, "moe_intermediate_size": 32}
QUICK = {"learning_rate": 4e-3}
STEPS, FEW = 40, 4


@pytest.fixture(scope="module")
def rl():
    libraries()
    with pytest.MonkeyPatch.context() as patch:
        module = importlib.import_module("rl")
        patch.setitem(module.grpo.ENGINE, "threads", 1)
        yield module


@pytest.fixture(scope="module")
def folder(rl, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alphabet")
    rl.grpo.save_model(folder, 0, rl.grpo.SHAPE | SMALLER)
    return folder


@pytest.fixture(scope="module")
def run(rl, folder):
    return rl.on_berth(folder, 0, STEPS, **QUICK)


@pytest.fixture
def llm(rl, folder):
    with berth.LLM(folder, **rl.grpo.ENGINE) as llm:
        yield llm


def passes(*results):
    assert all(passed for passed, _ in results), results


def begins_alike(whole, part):
    return (whole.completions[:FEW], whole.logprobs[:FEW]) == (part.completions, part.logprobs)


def test_reward_rises_while_experts_move(rl, run):
    passes(rl.learning(0, run))


def test_logprobs_are_the_trainers_up_to_a_near_tie(rl, run):
    passes(*rl.agreement([run]))
    assert run.findings.tokens > 0.99 * sum(len(ids) for step in run.completions for ids in step)


def test_a_hybrid_model_keeps_to_the_trainers_logprobs(rl, tmp_path):
    rl.grpo.save_model(tmp_path, 0, rl.grpo.HYBRID | SMALLER | {"full_attention_interval": 2})
    passes(*rl.agreement([rl.on_berth(tmp_path, 0, FEW, **QUICK)]))


def test_a_multimodal_wrapper_trains_its_language_model(rl, tmp_path, monkeypatch):
    """Published checkpoints of Qwen3.5 name this class, which is what TRL builds."""
    _, transformers = libraries()
    shape = rl.grpo.HYBRID | SMALLER | {"full_attention_interval": 2}
    rl.grpo.save_model(tmp_path, 0, shape)
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "patch_size": 2,
    }
    config = transformers.AutoConfig.for_model(
        "qwen3_5_moe", text_config=shape | {"eos_token_id": 26}, vision_config=vision
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    monkeypatch.setattr(
        rl.grpo, "GRPOTrainer", partial(rl.grpo.GRPOTrainer, processing_class=tokenizer)
    )
    trainer = rl.grpo.make_trainer(tmp_path, 0, 2, **QUICK)
    assert "ConditionalGeneration" in type(trainer.model).__name__
    with berth.LLM(tmp_path, **rl.grpo.ENGINE) as llm:
        rl.grpo.with_moving_experts(trainer, llm)
        assert max(rl.column(rl.grpo.train(trainer), rl.GAP)) < rl.MOST_GAP


def test_without_updates_the_same_measures_fail(rl, folder):
    stale = rl.without_updates(folder, 0, 8, **QUICK)
    passes(rl.staleness(stale))
    assert [passed for passed, _ in rl.agreement([stale])] == [False, False]


def test_moves_and_sleeps_change_no_rollout(rl, folder, run):
    still = rl.on_berth(folder, 0, FEW, moves=False, vllm_enable_sleep_mode=False, **QUICK)
    assert begins_alike(run, still)
    assert rl.on_berth(folder, 1, 1).completions[0] != run.completions[0]


def test_a_server_gives_the_same_run(rl, folder, run):
    with Server(folder, "--kv-cache-dtype", "float32") as server:
        trainer, remote = rl.grpo.make_trainer(folder, 0, FEW, **QUICK), berth.RemoteLLM(server.url)
        record = rl.watch(trainer)
        rl.grpo.with_moving_experts(trainer, remote)
        trainer.train()
        assert remote.status().weights_bytes == 0
    assert begins_alike(run, record)


def test_the_engine_is_in_deep_sleep_whenever_the_trainer_runs(rl, folder, llm):
    trainer, seen = rl.grpo.make_trainer(folder, 0, 2), []
    rollouts = rl.use_berth(trainer, llm)

    def look(*_):
        versions = {output.weight_version for output in rollouts.outputs}
        seen.append((llm.status().weights_bytes + llm.status().kv_bytes, versions))

    trainer.model.register_forward_hook(look)
    trainer.train()
    assert seen == [(0, {"0"}), (0, {"1"})]

    # A second turn or an evaluation comes with no new weights.
    once, twice = (rollouts.generate([[1], [1], [2]], None, 2)[1] for _ in range(2))
    assert len(once) == 3 and once != twice


def test_the_trainer_normalizes_over_the_tokens_that_filters_left(rl, folder):
    run = rl.on_berth(folder, 0, 2, temperature=0.7, top_k=9, top_p=0.8)
    passes(*rl.agreement([run]))


def test_the_trainer_normalizes_over_the_tokens_that_a_regex_left(rl, folder):
    run = rl.on_berth(folder, 0, 2, vllm_structured_outputs_regex="[a-c]{3}[x-z]+")
    for tokens in run.completions[0]:
        assert set(tokens[:3]) <= {0, 1, 2} and set(tokens[3:]) <= {23, 24, 25, 26}
    passes(*rl.agreement([run]))


def test_a_group_whose_masks_would_not_fit_one_request_is_cut(rl, folder, llm, monkeypatch):
    trainer = rl.grpo.make_trainer(folder, 0, 1, top_p=0.9)
    room = 3 * trainer.args.max_completion_length * trainer.model.config.vocab_size
    monkeypatch.setattr("berth.trainers.trl._MOST_MASK_TOKENS", room)
    rollouts = rl.use_berth(trainer, llm)
    rollouts.generate([[1]] * 8, None, 8)
    assert [len(output.outputs) for output in rollouts.outputs] == [3, 3, 2]


@pytest.mark.parametrize(
    "changes",
    [{"repetition_penalty": 1.1}, {"loss_type": "vespo"}],
)
def test_a_setting_that_would_train_wrongly_is_refused(rl, folder, llm, changes):
    trainer = rl.grpo.make_trainer(folder, 0, 1, **changes)
    with pytest.raises(berth.InvalidError, match="|".join(map(str, *changes.items()))):
        rl.use_berth(trainer, llm)
    assert not trainer.use_vllm and llm.status().state == "serving"


def test_tools_on_an_engine_with_a_shorter_context_are_warned_of(rl, folder, llm, caplog):
    trainer = rl.grpo.make_trainer(folder, 0, 1)
    llm.max_model_len = trainer.model.config.max_position_embeddings - 1
    for trainer.tools in [], [print]:
        rl.use_berth(trainer, llm)
        assert ("will end the training" in caplog.text) == bool(trainer.tools)


def test_images_and_aborted_rollouts_never_reach_the_trainer(rl, folder, llm, monkeypatch):
    rollouts = rl.use_berth(rl.grpo.make_trainer(folder, 0, 1), llm)
    with pytest.raises(berth.InvalidError, match="images"):
        rollouts.generate([[1]], [["picture"]], 1)

    def submit_and_abort(inputs, submit=llm._submit):
        llm.pause_generation()
        request = submit(inputs)
        llm.abort_all()
        return request

    monkeypatch.setattr(llm, "_submit", submit_and_abort)
    with pytest.raises(berth.ConflictError, match="cut short"):
        rollouts.generate([[1]], None, 1)


@pytest.fixture(scope="module")
def in_bfloat16(rl, folder, tmp_path_factory):
    """As checkpoints are published, though the example's trainer computes in float32."""
    torch, transformers = libraries()
    copy = tmp_path_factory.mktemp("bfloat16")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(copy)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.save_pretrained(copy)
    return copy


def largest_gap(rl, trainer):
    return max(rl.column(rl.grpo.train(trainer), rl.GAP))


def test_its_own_engine_takes_the_trainers_type(rl, in_bfloat16, caplog):
    trainer = rl.grpo.make_trainer(in_bfloat16, 0, 3, vllm_max_model_length=64, **QUICK)
    with rl.use_berth(trainer, threads=1, tensor_parallel_size=2).llm as llm:
        assert largest_gap(rl, trainer) < 1e-4 and "rounds" not in caplog.text
        assert (llm.max_model_len, llm.status().ranks) == (64, 2)

    trainer = rl.grpo.make_trainer(in_bfloat16, 0, 3, **QUICK)
    with berth.LLM(in_bfloat16, threads=1, max_model_len=64) as as_stored:
        with pytest.raises(berth.InvalidError, match="threads is for a new engine"):
            rl.use_berth(trainer, as_stored, threads=1)
        rl.use_berth(trainer, as_stored)
        assert largest_gap(rl, trainer) > 1e-3 and "rounds them to bfloat16" in caplog.text


@on_one_card("h100")
def test_on_a_gpu_its_own_engine_is_in_bfloat16_and_says_so(rl, folder, gpu, caplog):
    trainer = rl.grpo.make_trainer(folder, 0, 1, vllm_max_model_length=64)
    trainer.accelerator = Record(device=Record(type="cuda"), state=trainer.accelerator.state)
    trainer.accelerator.is_main_process = True
    with rl.use_berth(trainer, max_num_batched_tokens=64, max_total_tokens=64).llm as llm:
        assert llm._info.available_bytes < 0.3 * 8 * 2**30
    assert "are float32, but the engine rounds them to bfloat16, as it always does" in caplog.text


def test_lora_is_merged_into_the_engine_and_not_into_the_trainer(rl, folder, monkeypatch):
    import peft

    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], target_parameters=experts)
    monkeypatch.setattr(rl.grpo, "GRPOTrainer", partial(rl.grpo.GRPOTrainer, peft_config=lora))
    trainer = rl.grpo.make_trainer(folder, 0, 3, learning_rate=2e-2)
    frozen = [(x, x.detach().clone()) for x in trainer.model.parameters() if not x.requires_grad]
    digests = []
    rollouts = rl.use_berth(
        trainer,
        threads=1,
        max_model_len=64,
        after_load=lambda: digests.append(rollouts.llm.digest()),
    )
    with rollouts.llm:
        assert largest_gap(rl, trainer) < 1e-4 and len(set(digests)) == 3
    assert frozen and all(now.equal(before) for now, before in frozen)


def test_rloo_trains_and_the_engine_follows_it(rl, folder, tmp_path, monkeypatch):
    import trl

    monkeypatch.setattr(rl.grpo, "GRPOTrainer", trl.RLOOTrainer)
    monkeypatch.setattr(rl.grpo, "GRPOConfig", trl.RLOOConfig)
    trainer = rl.grpo.make_trainer(folder, 0, 2, top_k=9, beta=0.0, **QUICK)
    rollouts = rl.use_berth(trainer, threads=1, max_model_len=64)
    with rollouts.llm as llm:
        trainer.train()
        assert {output.weight_version for output in rollouts.outputs} == {"1"}
        rollouts.sync_weights()
        trainer.model.save_pretrained(tmp_path)
        small = {"threads": 1, "max_model_len": 64}
        with berth.LLM(tmp_path, **small) as trained, berth.LLM(folder, **small) as untrained:
            assert llm.digest() == trained.digest() != untrained.digest()


def test_the_example_draws_its_plot(rl, tmp_path, monkeypatch):
    picture = tmp_path / "grpo.png"
    monkeypatch.setattr(sys, "argv", ["grpo.py", "--steps", "2", "--plot", str(picture)])
    rl.grpo.main()
    assert picture.read_bytes().startswith(b"\x89PNG")
