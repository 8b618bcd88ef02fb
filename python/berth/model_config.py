"""What vLLM's scripts read from `llm.model_config`."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    model: str  # as it was given
    tokenizer: str
    max_model_len: int
    quantization: str | None
    logprobs_mode: str
    dtype_name: str
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    default_sampling: Mapping[str, Any]
    hf_json: Mapping[str, Any] = dataclasses.field(repr=False)  # config.json, as the file has it

    @property
    def dtype(self) -> Any:
        """A torch.dtype, as in vLLM. Only this imports torch."""
        import torch

        return getattr(torch, self.dtype_name)

    @property
    def hf_config(self) -> Any:
        """transformers' config, without `hf_overrides`."""
        from transformers import AutoConfig

        return AutoConfig.for_model(**self.hf_json)

    @property
    def hf_text_config(self) -> Any:
        return self.hf_config.get_text_config()

    def get_vocab_size(self) -> int:
        return self.vocab_size

    def get_hidden_size(self) -> int:
        return self.hidden_size

    def get_total_num_hidden_layers(self) -> int:
        return self.num_hidden_layers

    def get_diff_sampling_param(self) -> dict[str, Any]:
        return dict(self.default_sampling)
