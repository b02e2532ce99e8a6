"""The U-Net's attention, at the precision that its config asks for."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

# All but cuDNN's, whose backward pass is reported to give NaN on Stable Diffusion 2.1's weights.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class UpcastingAttention:
    """A diffusers attention processor. The default one never reads `upcast_attention`.

    Stable Diffusion 2.1 sets that because its queries and keys have products that half precision cannot resolve.
    """

    def __call__(
        self, attn: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: None = None
    ) -> Tensor:
        """(B, tokens, width), from that and the (B, others, width) that it attends to, by default itself."""
        state = hidden_states
        context = state if encoder_hidden_states is None else encoder_hidden_states
        values = attn.to_v(context)
        if attn.upcast_attention:
            state, context, values = state.float(), context.float(), values.float()
        exact = torch.autocast(state.device.type, enabled=False) if attn.upcast_attention else nullcontext()
        with exact, sdpa_kernel(_KERNELS):
            parts = (attn.to_q(state), attn.to_k(context), values)
            queries, keys, values = (part.unflatten(2, (attn.heads, -1)).transpose(1, 2) for part in parts)
            attended = F.scaled_dot_product_attention(queries, keys, values)
        return attn.to_out[0](attended.transpose(1, 2).flatten(2))
