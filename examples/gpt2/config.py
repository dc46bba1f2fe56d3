"""The settings in a config.json of transformers: each is obeyed, refused or without effect.

Those without effect are for initialising weights, for other heads or for the form of transformers'
outputs. Cross-attention is skipped without an encoder, there as here. The scripts' own options take
the place of `dtype`, of the rates of dropout and of the settings for sampling.
"""

from typing import Any

from model import ACTIVATIONS, GPT2

_SYNONYMS = {
    "n_embd": "hidden_size",
    "n_positions": "max_position_embeddings",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
}
_ONLY_VALUE = {
    "auto_map": {},
    "is_causal": True,
    "is_encoder_decoder": False,
    "pruned_heads": {},
    "quantization_config": {},
    "transformers_weights": "model.safetensors",
}
_ONLY_VALUE_IN_DECODING = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "repetition_penalty": 1,
    "suppress_tokens": [],
}


def model_of(config: dict[str, Any], decoding: bool = False) -> GPT2:
    """Return the model of a config, or raise a ValueError that names a setting."""

    def setting(key: str, default: Any, valid: Any, expected: str) -> Any:
        key = _SYNONYMS[key] if _SYNONYMS.get(key) in config else key
        if not valid(value := config.get(key, default)):
            raise ValueError(f"`{key}` is {value!r}, but this example supports only {expected}.")
        return value

    def size(key: str, default: int) -> int:
        return setting(key, default, lambda n: type(n) is int and n > 0, "a positive integer")

    def flag(key: str, default: bool) -> bool:
        return setting(key, default, lambda value: type(value) is bool, "true or false")

    def choice(key: str, default: Any, choices: list[Any]) -> Any:
        return setting(key, default, choices.__contains__, " or ".join(map(repr, choices)))

    def tokens(key: str, default: Any) -> list[int]:
        return _as_list(setting(key, default, _are_tokens, "the numbers of tokens"))

    choice("model_type", None, ["gpt2"])
    for key, only in (_ONLY_VALUE | (_ONLY_VALUE_IN_DECODING if decoding else {})).items():
        if config.get(key) is not None:
            choice(key, only, [only])
    width, heads = size("n_embd", 768), size("n_head", 12)
    if width % heads:
        raise ValueError(f"`n_embd` is {width}, which `n_head`, {heads}, does not divide.")
    stops = tokens("eos_token_id", 50256)
    return GPT2(
        vocabulary=size("vocab_size", 50257),
        context=size("n_positions", 1024),
        width=width,
        heads=heads,
        layers=size("n_layer", 12),
        epsilon=setting("layer_norm_epsilon", 1e-5, _is_epsilon, "a number from 0 up"),
        end_of_text=next(iter(tokens("bos_token_id", None) + stops), None),
        stops=tuple(stops),
        hidden=4 * width if config.get("n_inner") is None else size("n_inner", 0),
        activation=choice("activation_function", "gelu_new", [*ACTIVATIONS]),
        tied=flag("tie_word_embeddings", True),
        scale_by_width=flag("scale_attn_weights", True),
        scale_by_layer=flag("scale_attn_by_inverse_layer_idx", False),
        float32_scores=flag("reorder_and_upcast_attn", False),
    )


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _are_tokens(value: Any) -> bool:
    return all(type(token) is int for token in _as_list(value))


def _is_epsilon(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0
