"""The custom operators of ExecuTorch's language models in plain PyTorch, which can take any dtype and has gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    start_pos: int,
    attn_mask: Tensor | None = None,
    drpout_p: float = 0,  # as its schema spells it
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Each tensor has the axes batch, token, head and channel."""
    if attn_mask is None:
        key, value = (each[:, : start_pos + query.shape[1]] for each in (key, value))
        attn_mask = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool).tril(start_pos) if is_causal else None
    heads = (each.transpose(1, 2) for each in (query, key, value))
    attend: Any = torch.nn.functional.scaled_dot_product_attention
    found: Tensor = attend(*heads, attn_mask, scale=scale, enable_gqa=True)
    return found.transpose(1, 2).contiguous()


def _quantized_attention(*args: Any) -> Tensor:
    grids = zip(args[:3], args[8:14:2], args[9:14:2], strict=True)
    query, key, value = (_dequantized(steps, scale, zero) for steps, zero, scale in grids)
    return _attention(query, key, value, *args[3:8])


def _dequantized(steps: Tensor, scale: Tensor, zero: Tensor, *_: Any, **__: Any) -> Tensor:
    return (steps.float() - zero.float()) * scale.float()


def updated_cache(value: Tensor, cache: Tensor, start_pos: int) -> Tensor:
    return cache.to(value.dtype).slice_scatter(value, 1, start_pos, start_pos + value.shape[1])


PLAIN: dict[str, Callable[..., Any]] = {
    "llama.custom_sdpa.default": _attention,
    "llama.custom_quantized_sdpa.default": _quantized_attention,
    "quantized_decomposed.dequantize_per_token.default": _dequantized,
}
UPDATE_CACHE = "llama.update_cache.default"
CACHE_ROUNDING = "quantized_decomposed.quantize_per_token.default"
UNROUNDED: dict[str, Callable[..., Any]] = {
    "quantized_decomposed.choose_qparams_per_token_asymmetric.default": lambda values, *_: (
        torch.ones(*values.shape[:-1], 1),
        torch.zeros(*values.shape[:-1], 1),
    ),
    CACHE_ROUNDING: lambda values, *_: values,
}
"""With these, a quantized KV cache holds floats."""
