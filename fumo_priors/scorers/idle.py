"""The settings that cannot act, given a scorer and where it runs."""

from ..settings import BRIGHTNESS, IMPORTED, LIGHT, ScorerIdentity, Settings

_ASKING = ("patch_prompt", "box_prompt", "box_max_pixels", "box_max_tokens", "box_repetition_penalty", "head_dtype")
_FILTERING = ("temperature", "guide_blur", "radius_in_patches", "epsilon")
_RUNNING = ("server", "transformers", "vllm", "run.backend", "run.engines", "run.least_label_share")


def idle_settings(identity: ScorerIdentity, settings: Settings) -> dict[str, str]:
    """The reason, by `table` or `table.name`."""
    idle = {"run.workers": "the workers are those of --scheduler"} if settings.run.scheduler else {}
    if identity.from_folder or identity.family in (LIGHT, BRIGHTNESS, IMPORTED):
        idle["scorer.revision"] = "only a model on the hub has revisions"
    if identity.family == IMPORTED:
        idle |= {f"maps.{name}": "imported priors are not filtered again" for name in _FILTERING}
    if identity.family in (LIGHT, BRIGHTNESS, IMPORTED):
        why = f"it is for vision-language models, which {identity.settings.model} is not"
        return idle | dict.fromkeys([*(f"scorer.{n}" for n in _ASKING), "maps.boost", "maps.boost_cap", *_RUNNING], why)
    backend = "server" if settings.server.urls else settings.run.backend
    for name, owner in (("vllm", "vllm"), ("run.engines", "vllm"), ("transformers", "transformers")):
        if backend not in ("auto", owner):
            idle[name] = f"it is for the {owner} backend, and this job uses {backend}"
    return idle if settings.server.urls else idle | {"server": "no --server is given"}
