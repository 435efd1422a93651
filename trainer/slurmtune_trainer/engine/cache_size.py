"""The size of the decoder's KV cache, without torch, so that a plan can count it."""


def cache_bytes(
    token_bytes: int, *, prompts: int, prompt_tokens: int, samples: int, new_tokens: int, state_bytes: int = 0
) -> int:
    """With all `prompts` running at once, each with `samples` answers.

    `token_bytes` is one token's keys and values in all attention layers, and `state_bytes` a hybrid's for one sequence.
    """
    return prompts * (prompt_tokens * token_bytes + samples * (new_tokens * token_bytes + state_bytes))
