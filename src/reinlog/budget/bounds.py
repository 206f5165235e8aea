"""How many tokens a prompt can be billed as, before the provider has counted it."""

from typing import NamedTuple

from reinlog.events import Media

# Providers add a prompt of their own for tool use. The largest in our recordings is about 600 tokens.
HIDDEN_PROMPT_TOKENS = 1_000
BYTES_PER_TOKEN = 3


class PromptSize(NamedTuple):
    bound: int  # for the budget: never too low
    estimate: int  # for compaction: about right


def prompt_size(counted: PromptSize, new_bytes: int, media_tokens: int = 0) -> PromptSize:
    """No tokenizer makes more than one token of a byte."""
    return PromptSize(
        counted.bound + new_bytes + media_tokens + HIDDEN_PROMPT_TOKENS,
        counted.estimate + new_bytes // BYTES_PER_TOKEN + media_tokens // 2,
    )


def counted_bound(counted: int) -> int:
    """`count_tokens` is documented as an estimate that can differ slightly from the bill."""
    return counted + counted // 100 + 32


def media_bound(media: Media, model: str) -> int:
    """A PDF is billed as its text plus a picture of each page."""
    if media.pages:
        return media.text_bytes + media.pages * _image_bound(2000 * 2000, model)
    return _image_bound(media.pixels, model)


def _image_bound(pixels: int, model: str) -> int:
    if "claude" in model:
        return min(pixels // 700, 4_800) + 200  # a token per 28x28 patch, scaled down beyond that
    if "4o-mini" in model:
        return 48_200  # 2,833 plus 5,667 for each of up to 8 tiles
    return max(pixels // 400, 4_000)  # 32x32 patches times a factor of up to 2.46, or a flat rate
