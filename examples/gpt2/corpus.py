"""The text to train on."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer


def read(path: Path | None, tokenizer: Tokenizer, least: int) -> np.ndarray:
    """Return the tokens of a UTF-8 file or, without one, those of Python's own help."""
    try:
        text = path.read_text("utf-8-sig") if path else "".join(topics.values())
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"Cannot read {path}: byte {error.start} is not UTF-8.")
    tokens = np.array(tokenizer.encode(text).ids, np.int32)
    if len(tokens) < least:
        problem = f"has {len(tokens)} tokens" if text else "is empty"
        sys.exit(f"{path} {problem}, but one sequence needs {least} tokens.")
    return tokens
