"""Several ranks on GPUs: as threads and under mpirun, on one GPU and on all that there are."""

import json

import pytest
from support import gpu_ranks
from support.command import ENVIRONMENT, all_held, verdicts
from support.gpu_walk import walk_on_gpu, walks
from support.gpus import device_name, environment, on_one_card, some
from support.models import libraries
from support.mpi_jobs import mpirun
from support.random_walk import WALKS
from support.traffic import answers, prompt_of, together


@pytest.mark.parametrize(("name", "ranks", "experts", "spare"), some(walks(2), WALKS[1]))
@on_one_card("l40s")
@pytest.mark.slow
def test_a_random_walk_on_ranks_equals_a_fresh_engine_on_one(
    on_gpu, altered, quantized, name, ranks, experts, spare
):
    walk_on_gpu(on_gpu, altered, quantized, name, ranks, experts, spare)


def test_ranks_that_each_have_requests_give_the_bits_of_one(models, on_gpu):
    folder = models("qwen2_moe", dtype="bfloat16", num_hidden_layers=2)
    prompts = [prompt_of(length) for length in (2, 9, 20)]
    engine = on_gpu(folder, ranks=2, redundant_experts=3, max_batch_tokens=8)
    assert together(engine, prompts, max_tokens=2) == answers(on_gpu(folder), prompts, 2)
    assert all(rank.computed_tokens and rank.expert_rows for rank in engine.rank_reports())


@pytest.mark.parametrize(
    ("family", "ranks"), [("qwen3_5_moe", 4), ("nemotron_h", 3), ("deepseek_v3", 2)]
)
def test_over_nccl_decode_and_prefill_give_the_bits_and_the_load_of_one(
    models, with_nccl, family, ranks
):
    folder = models(family, dtype="bfloat16", hidden_size=24)
    one, many = (with_nccl(gpu_ranks.decode_and_prefill, count, folder) for count in (1, ranks))
    assert many == one


def test_so_do_drafts(models, with_nccl):
    folder = models("gpt_oss", dtype="bfloat16", hidden_size=24, num_hidden_layers=2)
    assert with_nccl(gpu_ranks.draft, 2, folder) == with_nccl(gpu_ranks.draft, 1, folder)


def test_so_do_steps_that_start_ahead_through_stops_and_preemptions(models, with_nccl):
    folder = models(dtype="bfloat16", num_hidden_layers=1)
    assert with_nccl(gpu_ranks.crowd, 2, folder) == with_nccl(gpu_ranks.crowd, 1, folder)


def test_a_rank_without_room_preempts_and_does_not_stand_by_while_another_runs_ahead(
    models, with_nccl
):
    longest, folder = 50, models(dtype="bfloat16", num_hidden_layers=1)
    assert with_nccl(gpu_ranks.steps_with_one_rank_full, folder, longest) < longest + 5


def test_graphs_with_transfers_outlive_sleeps_moves_and_updates(models, with_nccl):
    folders = [models(dtype="bfloat16", num_hidden_layers=1, seed=seed) for seed in (0, 1)]
    one, four = (with_nccl(gpu_ranks.sleep_move_and_update, n, *folders) for n in (1, 4))
    assert four == one and one[0] != one[-2]


def test_a_prefill_sends_each_row_once_and_overlaps_that_with_the_experts(models, with_nccl):
    """Each of the two ranks has two experts, and every row needs all four."""
    rows, shape = 256, {"hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 8}
    folder = models(
        "mixtral", dtype="bfloat16", num_local_experts=4, num_experts_per_tok=4, **shape
    )
    one, two = (with_nccl(gpu_ranks.prefill_in_rounds, n, folder, rows) for n in (1, 2))
    output, traffic, overlapped = two
    assert output == one[0] and overlapped
    # The last layer's experts run for one row. A row is padded to 64 values, as is its header.
    sent, row_bytes = rows + 1, 64 * 2
    assert traffic == [(2 * sent, sent * (row_bytes + 64)), (2 * sent, 2 * sent * row_bytes)]


def test_a_block_longer_than_the_pinned_buffers_moves_between_ranks(models, on_gpu):
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 1, "head_dim": 2}
    folder = models(
        "mixtral", dtype="bfloat16", num_local_experts=2, num_experts_per_tok=1, **shape
    )
    engine = on_gpu(folder, ranks=2)
    name = "model.layers.0.block_sparse_moe.experts.1.w2.weight"
    before = engine.digest(name)
    assert engine.place([[1, 0]]) == 2
    assert engine.digest(name) == before


@pytest.fixture
def launch(monkeypatch, gpu):
    def run(ranks, *words, **variables):
        given = ENVIRONMENT | environment() | variables
        monkeypatch.setattr("support.mpi_jobs.ENVIRONMENT", given)
        return json.loads(mpirun(ranks, *words, "--device", device_name(), "--json")[0])

    return run


def test_processes_that_share_a_gpu_give_the_bits_of_one(models, launch):
    folder = models(dtype="bfloat16", num_hidden_layers=1)
    flags = ["--max-total-tokens", 64, "--max-num-batched-tokens", 8, "--repeats", 1]
    flags += ["--only", "decode", "--batches", 2, "--decode", 2]
    one, two = (launch(n, "bench", folder, *flags, CUDA_VISIBLE_DEVICES="0") for n in (1, 2))
    assert (one["logprobs_hash"], "exchange") == (two["logprobs_hash"], two["transport"])


DRILLED = all_held(one_copy="skipped", same_bits_alone="held")


@pytest.mark.real_gpu
def test_the_drill_holds_on_one_gpu(model_a, launch):
    assert verdicts(launch(2, "check", model_a, CUDA_VISIBLE_DEVICES="0")) == DRILLED


@pytest.mark.real_gpu
def test_the_drill_holds_over_nccl(model_a, launch):
    if (count := libraries()[0].cuda.device_count()) < 2:
        pytest.skip("ranks use NCCL only if each has a GPU")
    for processes in count, 1:
        found = launch(processes, "check", model_a, "--tp", count)
        assert (verdicts(found), found["transport"]) == (DRILLED, "nccl")
