"""The tokenizer of the tiny language models."""

import json


def write_byte_tokenizer(folder):
    """Write a tokenizer.json whose 257 tokens are the bytes and an end of text."""
    # Written as a file, because versions of `tokenizers` build one in different ways.
    letters = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    vocabulary = {token: i for i, token in enumerate([*letters, "<|endoftext|>"])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 256, "content": "<|endoftext|>", "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
