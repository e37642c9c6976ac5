"""Where bf16 pays."""

import torch


def has_bf16(device: torch.device) -> bool:
    """In its own instructions. Emulated, bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
