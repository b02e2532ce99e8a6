"""Whether a store's priors are any good, in a sentence or two."""

from typing import Any

from ..priors.agreement import LEAST_SCENES
from ..runtime.progress import counted
from ..settings import BRIGHTNESS, RunSettings


def verdict(summary: dict[str, Any]) -> dict[str, str]:
    """Its `level` is `good`, `bad` or `unknown`."""
    level, text = _judge(summary)
    return {"level": level, "text": text}


def _judge(summary: dict[str, Any]) -> tuple[str, str]:
    scores, agreement, share = summary["scores"], summary["agreement"], summary["label_share"]
    if not scores:
        return "unknown", "No sample has its maps yet, so there is nothing to judge. Run `fumo precompute` to the end."
    if scores["uninformative"]:
        return (
            "bad",
            f"This scorer is uninformative here: {scores['uninformative']}. Training will gain nothing from it.",
        )
    if share and share["mean"] < RunSettings().least_label_share:
        return "bad", "The model would rather answer with other words than the labels, so its scores mean little."
    if not agreement:
        return "unknown", "These photos have no targets, so agreement cannot be measured. Judge the priors by eye."
    ours, theirs, interval = agreement["pooled"], agreement["brightness"]["pooled"], agreement["lead_interval"]
    if ours is None or theirs is None:
        return "unknown", "These pairs show no reflection that varies, so agreement cannot be measured."
    if summary["scorer"]["model"] == BRIGHTNESS:
        return "bad", f"These priors are plain brightness (agreement {ours:.2f}), which is only the level to beat."
    figures = f"agreement {ours:.2f} against {theirs:.2f}, on {counted(agreement['scenes'], 'scene')}"
    if not interval:
        return (
            "unknown",
            f"Too few to tell whether the priors beat plain brightness: {figures}. It takes {LEAST_SCENES}.",
        )
    if interval[0] > 0:
        return "good", f"The priors follow the true reflection better than plain brightness does: {figures}."
    if interval[1] < 0:
        return "bad", f"The priors follow the true reflection worse than plain brightness does: {figures}."
    return "unknown", f"The priors are not clearly better than plain brightness: {figures}."
