"""Tiny seeded checkpoints saved by transformers, and what transformers computes from them.

torch and transformers are imported on first use: a test that needs neither does not wait for them.
"""

import copy
import functools
import json

import numpy as np
import tokenizers

from support.checkpoints import write_json

VOCABULARY = 307
LAYERS, EXPERTS, CHOSEN = 3, 7, 3
SPECIAL_TOKENS = ["<|end|>", "<|turn|>", "<|stop|>", "<|mark|>"]
END, TURN, STOP, MARK = range(256, 260)

# No size is a multiple of a vector's width, and no constant is a default. The keys are spelled as
# transformers 4 wrote them; transformers 5 saves them in its own way.
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 84,
    "intermediate_size": 53,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-3,
    "rope_theta": 3000.0,
    "hidden_act": "silu",
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END,
}
QWEN_EXPERTS = {"num_experts": EXPERTS, "num_experts_per_tok": CHOSEN, "moe_intermediate_size": 37}
LOCAL_EXPERTS = {"num_local_experts": EXPERTS, "num_experts_per_tok": CHOSEN}
GRANITE_SCALES = {
    "embedding_multiplier": 2.5,
    "attention_multiplier": 0.17,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.3,
}
SIGMOID_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": CHOSEN,
    "moe_intermediate_size": 37,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
}
SHARED_EXPERTS = QWEN_EXPERTS | {"shared_expert_intermediate_size": 45}
DELTA_NET = {
    "full_attention_interval": 2,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
}
HYBRIDS = {
    "qwen3_5_moe": DELTA_NET | SHARED_EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "qwen3_5": DELTA_NET | {"model_type": "qwen3_5_text"},
    "qwen3_next": DELTA_NET | SHARED_EXPERTS,
    "nemotron_h": SIGMOID_EXPERTS
    | {
        "hybrid_override_pattern": "M*E",
        "layer_norm_epsilon": 1e-3,
        "head_dim": 18,
        "mamba_num_heads": 6,
        "mamba_head_dim": 10,
        "n_groups": 2,
        "ssm_state_size": 11,
        "moe_shared_expert_intermediate_size": 45,
        "moe_latent_size": 30,
        "chunk_size": 16,
    },
    "granitemoehybrid": LOCAL_EXPERTS
    | GRANITE_SCALES
    | {
        "layer_types": ["mamba", "attention", "mamba"],
        "mamba_n_heads": 12,
        "mamba_d_state": 11,
        "shared_intermediate_size": 45,
        "mamba_chunk_size": 16,
    },
}
LATENT = SIGMOID_EXPERTS | {
    "num_key_value_heads": 6,
    "first_k_dense_replace": 1,
    "q_lora_rank": 22,
    "kv_lora_rank": 26,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 14,
}
# With fewer heads, many scores are 0, and transformers breaks ties in no fixed way.
INDEXER = {"index_n_heads": 20, "index_head_dim": 12, "index_topk": 19}
LATENT_FAMILIES = {
    "deepseek_v3": LATENT,
    "glm4_moe_lite": LATENT | {"n_group": 1, "topk_group": 1, "v_head_dim": 70},
    "deepseek_v32": LATENT | INDEXER,
    "glm_moe_dsa": LATENT | INDEXER | {"index_topk_pattern": "FSF"},
}
FAMILIES = (
    {
        "qwen3_moe": QWEN_EXPERTS | {"hidden_size": 77, "head_dim": 18, "norm_topk_prob": True},
        "qwen2_moe": SHARED_EXPERTS,
        "mixtral": LOCAL_EXPERTS,
        "olmoe": {"num_experts": EXPERTS, "num_experts_per_tok": CHOSEN},
        "granitemoe": LOCAL_EXPERTS | GRANITE_SCALES,
        "glm4_moe": SIGMOID_EXPERTS | {"head_dim": 20, "use_qk_norm": True, "attention_bias": True},
        "minimax_m2": LOCAL_EXPERTS | {"head_dim": 20, "rotary_dim": 10},
        "gpt_oss": LOCAL_EXPERTS | {"head_dim": 18, "sliding_window": 9, "swiglu_limit": 1.5},
        "qwen3": {"hidden_size": 77, "head_dim": 18},
        "qwen2": {},
        "llama": {},
    }
    | HYBRIDS
    | LATENT_FAMILIES
)
MOE_FAMILIES = [family for family, config in FAMILIES.items() if "num_experts_per_tok" in config]
ROUTER_BIAS = "e_score_correction_bias"


def present(config):
    return {key: copy.deepcopy(value) for key, value in config.items() if value is not ...}


def published_config(family, **changes):
    """A config as its authors would publish it. A key changed to `...` is left out."""
    return present({"model_type": family} | COMMON | FAMILIES[family] | changes)


@functools.cache
def tiny_tokenizer():
    """One token for each byte, then the special ones. The model's last ids are not in it."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {piece: index for index, piece in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def encode(text):
    return tiny_tokenizer().encode(text).ids


@functools.cache
def libraries():
    import torch
    import transformers

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return torch, transformers


def is_router(name):
    return name.endswith((".gate", ".router"))


def layer_of(name):
    return int(name.split(".layers.")[1].split(".")[0])


def seeded_values(name, shape, random, zero_centred=False):
    """Scaled so that attention, routing and logits are all far from uniform."""
    noise = random.standard_normal(shape, np.float32)
    if name.endswith(ROUTER_BIAS):  # near 7, as GLM's are, where bfloat16 has steps of 1/32
        return 7 + 0.05 * noise
    if name.endswith("A_log"):  # so that a state remembers for tens of tokens, or hundreds
        return noise - 3
    if name.endswith("sinks"):  # each weighs as much as a good share of the positions
        return 1 + noise
    if "norm" in name and zero_centred and "linear_attn" not in name:
        return 0.3 * noise
    if "norm" in name or name.endswith(".D"):
        return 1 + 0.3 * noise
    if name.endswith("bias"):
        return 0.3 * noise
    sharp = is_router(name.removesuffix(".weight")) or "embed" in name or "lm_head" in name
    return noise * ((2.5 if sharp else 1.2) / shape[-1] ** 0.5)


def seeded_model(family, seed, changes, dtype="float32"):
    _, transformers = libraries()
    config = transformers.AutoConfig.for_model(**published_config(family, **changes))
    return seeded(transformers.AutoModelForCausalLM.from_config(config), seed, dtype)


def seeded(model, seed, dtype):
    torch, _ = libraries()
    random = np.random.default_rng(seed)
    zero_centred = model.config.model_type.startswith(("qwen3_5", "qwen3_next"))
    with torch.no_grad():
        for name, parameter in sorted(model.named_parameters()):
            values = seeded_values(name, parameter.shape, random, zero_centred)
            parameter.copy_(torch.from_numpy(values))
    model.to(getattr(torch, dtype))
    for name, module in model.named_modules():
        if hasattr(module, ROUTER_BIAS):  # a buffer, which checkpoints keep in float32
            values = seeded_values(
                f"{name}.{ROUTER_BIAS}", getattr(module, ROUTER_BIAS).shape, random
            )
            setattr(module, ROUTER_BIAS, torch.from_numpy(values))
    return model


class Models:
    """Saves each model once. The folders are shared between tests, which must not change them."""

    def __init__(self, root):
        self.root, self.folders = root, {}

    def __call__(self, family="qwen3_moe", seed=0, dtype="float32", save=None, **changes):
        key = json.dumps([family, seed, dtype, save, changes], sort_keys=True, default=repr)
        if key not in self.folders:
            folder = self.root / f"{family}-{len(self.folders)}"
            model = seeded_model(family, seed, changes, dtype)
            model.save_pretrained(folder, **save or {})
            tiny_tokenizer().save(str(folder / "tokenizer.json"))
            write_json(folder / "tokenizer_config.json", {"eos_token": SPECIAL_TOKENS[0]})
            self.folders[key] = folder
        return self.folders[key]


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


class Transformers:
    """The oracle: a folder as transformers loads it, run in float32 unless told otherwise."""

    def __init__(self, folder, dtype="float32", auto="AutoModelForCausalLM"):
        torch, transformers = libraries()
        self.model = getattr(transformers, auto).from_pretrained(
            folder,
            dtype=getattr(torch, dtype),
            attn_implementation="eager",
            experts_implementation="eager",
        )
        self.choices = {}
        for name, module in self.model.named_modules():
            if is_router(name):
                module.register_forward_hook(functools.partial(self.keep, layer_of(name)))

    def favour(self, routed, margin):
        """For the next run, adds `margin` to the bias of the experts that `routed` lists."""
        torch, _ = libraries()
        for name, module in self.model.named_modules():
            if hasattr(module, ROUTER_BIAS):
                experts = torch.from_numpy(routed[:, layer_of(name)].astype(np.int64))
                bias = getattr(module, ROUTER_BIAS).float().repeat(len(experts), 1)
                setattr(
                    module,
                    ROUTER_BIAS,
                    bias.scatter_add(1, experts, torch.full(experts.shape, margin)),
                )
        return self

    def keep(self, layer, module, inputs, outputs):
        chosen = next(part for part in outputs if not part.is_floating_point())
        bias = getattr(module, ROUTER_BIAS, inputs[1] if len(inputs) > 1 else None)  # or MiniMax's
        if bias is not None:  # this router leaves its choices in any order
            scores = (outputs[0].sigmoid() + bias).gather(1, chosen)
            chosen = chosen.gather(1, scores.argsort(descending=True))
        self.choices[layer] = chosen.numpy()

    def run(self, tokens):
        """Logits [token][vocabulary], and experts [token][layer][rank], zero in a dense layer."""
        torch, _ = libraries()
        with torch.inference_mode():
            logits = self.model(torch.tensor([tokens]), use_cache=False).logits[0].float().numpy()
        config = self.model.config.get_text_config()
        chosen = config.num_experts_per_tok if self.choices else 0
        routed = np.zeros((len(tokens), config.num_hidden_layers, chosen), np.uint16)
        for layer, choices in self.choices.items():
            routed[:, layer] = choices
        return logits, routed


def to_numpy(tensor):
    torch, _ = libraries()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def rounded(array, dtype):
    """A float32 array as torch rounds it to `dtype`."""
    torch, _ = libraries()
    return to_numpy(torch.tensor(array).to(getattr(torch, dtype)))
