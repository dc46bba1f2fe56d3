"""The settings in a config.json of transformers: each is obeyed, refused or without effect.

Those without effect are for initialising weights, for generating text or for the form of
transformers' outputs. A missing setting has transformers' default.
"""

from typing import Any

from llama.model import Config

_CHOICES = {
    "hidden_act": ["silu", "swish"],
    "attention_bias": [False],
    "mlp_bias": [False],
    "attention_dropout": [0],
    "rope_interleaved": [False],
    "partial_rotary_factor": [1],
    "auto_map": [{}],
    "is_causal": [True],
    "is_encoder_decoder": [False],
    "quantization_config": [{}],
    "transformers_weights": ["model.safetensors"],
}


def config_of(settings: dict[str, Any]) -> Config:
    """Return the sizes of a model, or raise a ValueError that names a setting."""

    def refuse(key: str, expected: str) -> ValueError:
        return ValueError(f"`{key}` is {settings.get(key)!r}, but this example needs {expected}.")

    def setting(key: str, default: Any, valid: Any, expected: str) -> Any:
        if settings.get(key) is not None and not valid(settings[key]):
            raise refuse(key, expected)
        return default if settings.get(key) is None else settings[key]

    def size(key: str, default: int) -> int:
        return setting(key, default, lambda n: type(n) is int and n > 0, "a positive integer")

    def number(key: str, default: float) -> float:
        return float(setting(key, default, _is_positive, "a positive number"))

    if settings.get("model_type") != "llama":
        raise refuse("model_type", "'llama'")
    for key in ("rope_parameters", "rope_scaling"):  # the newer name, and the older
        settings = settings | setting(key, {}, _is_plain_rope, "the type 'default'")
    for key, choices in _CHOICES.items():
        setting(key, None, choices.__contains__, " or ".join(map(repr, choices)))
    width, heads = size("hidden_size", 4096), size("num_attention_heads", 32)
    key_heads, head_width = size("num_key_value_heads", heads), size("head_dim", width // heads)
    if width % heads:
        raise refuse("num_attention_heads", f"a divisor of `hidden_size`, {width}")
    if heads % key_heads:
        raise refuse("num_key_value_heads", f"a divisor of `num_attention_heads`, {heads}")
    if head_width % 2:
        raise refuse("head_dim", f"heads of an even width, not {head_width}")
    return Config(
        vocabulary=size("vocab_size", 32000),
        width=width,
        hidden=size("intermediate_size", 11008),
        layers=size("num_hidden_layers", 32),
        heads=heads,
        key_heads=key_heads,
        head_width=head_width,
        context=size("max_position_embeddings", 2048),
        epsilon=number("rms_norm_eps", 1e-6),
        rope_base=number("rope_theta", 10_000),
        tied=setting("tie_word_embeddings", False, lambda x: type(x) is bool, "true or false"),
    )


def _is_plain_rope(rope: Any) -> bool:
    return type(rope) is dict and rope.get("rope_type", rope.get("type", "default")) == "default"


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and value > 0
