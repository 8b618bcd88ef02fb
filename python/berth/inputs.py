"""The forms of a prompt, where vLLM has them."""

from ._prompts import Prompt as PromptType
from ._prompts import TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
