"""Read a file of prompts, and set some aside for the held-out loss."""

import json
import random
from collections.abc import Sequence
from pathlib import Path

HELD_OUT_ONE_IN, MOST_HELD_OUT = 8, 8


def read_prompts(path: Path) -> list[str]:
    """Return the lines that are not blank, from a file in UTF-8, UTF-16 or UTF-32."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not Unicode text: save it as UTF-8. {error}") from None
    if "\0" in text:
        raise ValueError(f"{path} is not a text file, or mixes encodings: save it as UTF-8")
    # Files that were joined have a BOM, or DOS's end mark, within them.
    lines = text.replace("\ufeff", "").replace("\x1a", "").splitlines()
    return [line.strip() for line in lines if line.strip()]


def split_prompts(prompts: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the prompts to train on, with their repeats, and the held-out ones. No seed changes the split."""
    distinct = list(dict.fromkeys(prompts))
    if len(distinct) < 2:
        raise ValueError(f"--prompts needs at least 2 different lines, as one is held out, but has {len(distinct)}")
    count = min(-(-len(distinct) // HELD_OUT_ONE_IN), MOST_HELD_OUT)
    held_out = random.Random(0).sample(distinct, count)
    return [prompt for prompt in prompts if prompt not in held_out], held_out
