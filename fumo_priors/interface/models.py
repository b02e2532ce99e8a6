"""Devices, and the priors that a model sees."""

from ..jobs.on_demand import Prior, RunScorer, StoredPriors, papers_priors, prior_maps
from ..runtime.devices import best_device, out_of_memory_means, uses_bfloat16, where
from ..scorers.choice import can_run_qwen
from ..scorers.registry import NO_SCORER, keep_scorer, kind_of
