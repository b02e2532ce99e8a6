"""FUMO's two stages. Their networks import diffusers, which is slow, so only on first use."""

from . import coarse, refine

__all__ = ["coarse", "refine"]
