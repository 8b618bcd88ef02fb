"""Latent attention's cache and formats, its indexer's ties, and Kimi's wrappers."""

import re

import numpy as np
import pytest
from support.agreement import TOLERANCE, largest_error
from support.checkpoints import WEIGHTS_FILE, read_json, read_tensors, write_json
from support.engine import Dtype, Finish, inspect
from support.models import (
    VOCABULARY,
    Transformers,
    libraries,
    log_softmax,
    published_config,
    seeded,
    tiny_tokenizer,
)
from support.native import Status
from support.processor import tuned_kernel_sets
from support.quantized import FORMATS, make_checkpoint
from support.traffic import answers, distributions, fresh, prompt_of, refused, submit

ATTENTION = "model.layers.1.self_attn."


def test_the_cache_holds_each_latent_once(tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_experts_per_tok": 8}
    write_json(tmp_path / "config.json", published_config("deepseek_v3", **sizes))
    info = inspect(tmp_path, max_total_tokens=1024)
    assert 1 <= info.kv_bytes / (1024 * info.layers * (512 + 64) * 2) < 1.02


def test_beyond_its_budget_only_an_indexers_own_work_grows(models):
    folder = models("glm_moe_dsa")
    config, info = read_json(folder / "config.json"), inspect(folder)
    indexers, size = config["indexer_types"].count("full"), config["index_head_dim"]
    assert info.reach == config["index_topk"] and 0 < indexers < info.layers
    assert info.position_bytes - info.reach_bytes == indexers * size * 2
    assert info.position_flops - info.reach_flops == indexers * 2 * config["index_n_heads"] * size


@pytest.mark.parametrize("name", ["fp8 block", "ct w8a8 zeros", "gptq zeros", "modelopt nvfp4"])
def test_the_key_rows_are_read_exactly_in_any_format(start, models, altered, tmp_path, name):
    """Only kv_b_proj is quantized. Its heads start in the middle of its blocks and panels.

    What the value rows multiply is rounded to 8 bits, in which a row's largest element is exact.
    So here the values come from one huge element of the latent, and the keys from all the others.
    """
    source = models("deepseek_v3", first_k_dense_replace=3, kv_lora_rank=70, qk_nope_head_dim=43)
    tensors = {name: array.copy() for name, array in read_tensors(source).items()}
    heads = read_json(source / "config.json")["num_attention_heads"]
    for name, array in tensors.items():
        if "kv_a_layernorm" in name:
            array[0] *= 2.0**24
        elif "kv_b_proj" in name:
            array.reshape(heads, -1, 70)[:, :43, 0] = 0
        elif "o_proj" in name:
            array *= 2.0**-24
    source = altered(source, tensors)
    made = make_checkpoint(source, tmp_path / "made", name, re.compile(r".*kv_b_proj\.weight"))
    prompt = prompt_of(40)
    logits, _ = Transformers(altered(source, made.values)).run(prompt)
    engine = start(made.folder, kv_dtype=Dtype.FLOAT32)
    _, top = submit(engine, prompt, 0, prompt_logprobs=True, top_logprobs=VOCABULARY).scores()
    assert np.abs(distributions(top[1:]) - log_softmax(logits[:-1])).max() < TOLERANCE
    expected = fresh(made.folder, kernels="reference", kv_dtype=Dtype.FLOAT32)
    for kernels in tuned_kernel_sets():
        assert fresh(made.folder, kernels=kernels, kv_dtype=Dtype.FLOAT32) == expected, kernels


def test_an_indexer_whose_scores_all_tie_picks_the_first_positions(start, models, altered):
    """Then a late token's logits depend on those tokens and on itself, and on no other."""
    folder = models("deepseek_v32")
    budget = read_json(folder / "config.json")["index_topk"]
    tensors = {
        name: 0 * array if "weights_proj" in name else array
        for name, array in read_tensors(folder).items()
    }
    engine, prompt = start(altered(folder, tensors)), prompt_of(300)

    def with_another_token_at(position):
        changed = [(token + (at == position)) % 256 for at, token in enumerate(prompt)]
        return answers(engine, [changed], 1)[0].top.tobytes()

    unchanged = with_another_token_at(None)
    assert with_another_token_at(budget - 1) != unchanged
    assert with_another_token_at(budget) == with_another_token_at(298) == unchanged


@pytest.mark.parametrize(
    "powers",
    [
        {"kv_a_layernorm.weight": 18, "kv_b_proj.weight": -18},
        {"kv_a_layernorm.weight": -22, "kv_b_proj.weight": 22},
        {"indexer.k_norm.weight": 18, "indexer.k_norm.bias": 18},
        {"indexer.wq_b.weight": 18},
    ],
)
def test_what_a_float16_cache_cannot_hold_is_refused(start, models, altered, powers):
    """Each of these is the same model as the plain one."""
    plain, prompt = models("deepseek_v32"), prompt_of(40)
    tensors = read_tensors(plain)
    for name, power in powers.items():
        tensors[ATTENTION + name] = tensors[ATTENTION + name] * np.float32(2.0**power)
    folder = altered(plain, tensors)
    request = submit(start(folder), prompt)
    assert request.result().finish == Finish.FAILED
    assert "--kv-cache-dtype bfloat16" in request.reply().message.decode()
    wide = [fresh(each, [prompt], kv_dtype=Dtype.BFLOAT16) for each in (folder, plain)]
    assert wide[0] == wide[1]


def test_a_layer_that_shares_picks_may_still_bring_an_indexer(start, models, altered):
    """As when sharing is switched on for a checkpoint that was saved without it."""
    folder, unshared = models("glm_moe_dsa"), models("glm_moe_dsa", index_topk_pattern="FFF")
    tensors = read_tensors(unshared) | read_tensors(folder)
    assert ATTENTION + "indexer.wk.weight" in tensors.keys() - read_tensors(folder).keys()
    tensors[ATTENTION + "indexer.wk.weight_scale_inv"] = np.ones((1, 1), np.float32)
    engine = start(altered(folder, tensors))
    engine.update(tensors)
    assert answers(engine) == fresh(folder)
    for name in ("layers.0.self_attn.indexer.wk.scales", "layers.1.self_attn.indexer.wv.weight"):
        with refused(Status.INVALID, name):
            engine.update(tensors | {"model." + name: np.ones(1, np.float32)})


@pytest.mark.parametrize("family", ["kimi_k2", "kimi_k25"])
def test_kimi_is_deepseek_v3_and_takes_a_folder_that_says_so(models, altered, start, family):
    """transformers has no class of its own for Kimi's language model, and saves DeepSeek's name."""
    _, transformers = libraries()
    engine = start(altered(models("deepseek_v3"), model_type=family))
    assert engine.info.family == family.encode()
    assert answers(engine) == fresh(models("deepseek_v3"))
    trained = altered(models("deepseek_v3", seed=1), model_type="kimi_k2")
    transformers.DeepseekV3Config.from_pretrained(trained).save_pretrained(
        saved := altered(trained)
    )
    assert read_json(saved / "config.json")["model_type"] == "deepseek_v3"
    for folder in (saved, trained):
        engine.update_folder(folder)
        assert answers(engine) == fresh(trained)
    with refused(Status.INVALID, "model_type"):
        engine.update_folder(altered(saved, model_type="glm4_moe_lite"))


def test_kimi_k25_is_taken_as_published_as_saved_and_as_a_state_dict(start, altered, tmp_path):
    _, transformers = libraries()
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
    vision |= {"num_attention_heads": 2, "patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2}
    config = transformers.AutoConfig.for_model(
        "kimi_k25",
        text_config=published_config("deepseek_v3"),
        vision_config=vision,
        projection_hidden_size=16,
        tie_word_embeddings=False,
    )
    model = seeded(transformers.AutoModelForImageTextToText.from_config(config), 0, "float32")
    model.save_pretrained(saved := tmp_path / "saved")
    tiny_tokenizer().save(str(saved / "tokenizer.json"))
    engine = start(saved, kv_dtype=Dtype.FLOAT32)
    assert engine.info.family == b"kimi_k25" and engine.info.skipped_tensors > 0
    error = largest_error(engine, saved, prompt_of(41), 12, auto="AutoModelForImageTextToText")
    assert error < TOLERANCE

    digest = engine.digest()
    engine.sleep(2)
    engine.update({name: tensor.numpy() for name, tensor in model.state_dict().items()})
    assert engine.digest() == digest

    tensors = {
        name.replace(".blocks.", ".layers."): array for name, array in read_tensors(saved).items()
    }
    assert "language_model.model.layers.0.input_layernorm.weight" in tensors
    experts = re.compile(r"language_model.*\.experts\..*")
    made = make_checkpoint(altered(saved, tensors), tmp_path / "int4", "ct w4a16", experts)
    ignored = [
        "lm_head",
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|down)_proj",
    ]
    text = published_config("deepseek_v3", model_type="kimi_k2")
    text["quantization_config"] = FORMATS["ct w4a16"].config | {"ignore": ignored}
    published = start(folder := altered(made.folder, text_config=text, quantization_config=None))
    assert published.info.quantization == b"compressed-tensors W4A16"
    for name in published.names():
        assert np.array_equal(published.read(name, Dtype.FLOAT32), made.values[name]), name

    def size_without_files(ignore):
        text["quantization_config"]["ignore"] = ignore
        (bare := altered(folder, text_config=text)).joinpath(WEIGHTS_FILE).unlink()
        return inspect(bare).weights_bytes

    expected = size_without_files(["re:.*lm_head", *ignored[1:]])
    assert size_without_files(ignored) == expected > size_without_files(ignored[1:])
    floats = [name.removesuffix(".weight") for name in published.names() if ".experts." not in name]
    for spelling in ("language_model.model.blocks.", "model.language_model.layers."):
        ignore = [name.replace("language_model.model.layers.", spelling) for name in floats]
        assert ignore != floats and size_without_files(ignore) == expected
