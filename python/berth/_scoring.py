"""vLLM's logprob_token_ids. The engine reports only the likeliest tokens and the one that it drew.
So each other one is asked for afterwards, by a request that is forced to draw it there. Raw
logprobs ignore that force, and have the same bits in any batch and from the prefix cache."""

import itertools
from collections.abc import Callable

from ._prompts import RequestInputs
from .errors import Status, failure
from .outputs import RequestOutput
from .sampling_params import SamplingParams

_FORCE = 1e20
_AT_ONCE = 256  # each request holds a copy of all the tokens before


def _probe(inputs: RequestInputs, drawn: list[int], token: int) -> RequestInputs:
    params = SamplingParams(
        max_tokens=1,
        temperature=0,
        logit_bias={token: _FORCE},
        logprobs=0,
        logprobs_mode="raw_logprobs",
        detokenize=inputs.params.detokenize,
    )
    tokens = inputs.tokens + drawn
    return RequestInputs(inputs.request_id, None, tokens, inputs.cache_salt, params, False)


def add_scored_ids(
    inputs: RequestInputs,
    output: RequestOutput,
    run: Callable[[list[RequestInputs]], list[RequestOutput]],
) -> None:
    wanted = (
        (row, _probe(inputs, sample.token_ids[:position], token))
        for sample in output.outputs
        for position, row in enumerate(sample.logprobs or ())
        for token in inputs.scored_ids
        if token not in row
    )
    while some := list(itertools.islice(wanted, _AT_ONCE)):
        for (row, _), answer in zip(some, run([probe for _, probe in some]), strict=True):
            scores = answer.outputs[0].logprobs
            if not scores or answer.weight_versions != output.weight_versions:
                message = "an update or an abort came before logprob_token_ids were scored"
                raise failure(Status.CONFLICT, message)
            row.update(scores[0])
