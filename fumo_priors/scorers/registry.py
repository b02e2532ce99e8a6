"""The scorers, and pinning down which one a name means, so that two never mix in one store."""

from pathlib import Path

from msgspec.structs import asdict

from ..errors import FumoError
from ..runtime.weights import KEPT_HEAD, keep_head
from ..settings import BRIGHTNESS, IMPORTED, LIGHT, ScorerIdentity, ScorerSettings, Settings
from . import brightness, light, vlm
from .kind import Scorer, ScorerKind

_IMPORTED = ScorerKind(lambda settings, *_: settings.pinned_as(IMPORTED), load=None, is_papers_prior=True)
_BY_FAMILY = {IMPORTED: _IMPORTED, BRIGHTNESS: brightness.KIND, LIGHT: light.KIND}  # Any other family is a VLM.
NO_SCORER = ScorerIdentity(ScorerSettings(model="none", revision=""), IMPORTED, False)  # Of a run on no store.


def kind_of(identity: ScorerIdentity) -> ScorerKind:
    return _BY_FAMILY.get(identity.family, vlm.KIND)


def identify(
    settings: ScorerSettings, recorded: ScorerIdentity | None, served: bool, named: bool = False
) -> ScorerIdentity:
    """Resolve `settings`, and refuse them if they differ from those that a store's or a run's results came from."""
    may_mean_another = named and settings.model != LIGHT  # Upgrading fumo must not stop a job's own command.
    if recorded and not may_mean_another and kind_of(recorded).head and settings == recorded.settings:
        return recorded  # It has its own copy of the head, whatever has become of the original.
    identity = next(filter(None, (kind.pin(settings, recorded, served) for kind in (*_BY_FAMILY.values(), vlm.KIND))))
    if recorded and identity.fingerprint != recorded.fingerprint:
        old, new = asdict(recorded.settings), asdict(identity.settings)
        differences = "".join(f"  {n}: {old[n]!r} in the store, {new[n]!r} now\n" for n in old if old[n] != new[n])
        raise FumoError(
            f"This store was made by another scorer. What differs:\n{differences}"
            "Leave these settings out to go on with the store's own scorer, or name a new store."
        )
    return identity


def load_scorer(identity: ScorerIdentity, settings: Settings, home: Path) -> Scorer:
    if not (load := kind_of(identity).load):
        raise FumoError("This run was trained on imported priors, so it has no scorer. Give --priors STORE.")
    return load(identity, settings, home)


def keep_scorer(identity: ScorerIdentity, store: Path, run: Path) -> None:
    """Give a run what the store keeps of its scorer."""
    if kind_of(identity).head:
        keep_head(store / KEPT_HEAD, run)


def idle_settings(identity: ScorerIdentity, settings: Settings) -> dict[str, str]:
    """Why each setting that cannot act with this scorer cannot, by `table` or `table.name`."""
    kind, model = kind_of(identity), identity.settings.model
    idle = {"run.workers": "the workers are those of --scheduler"} if settings.run.scheduler else {}
    if identity.from_folder or not kind.reads_prompts:
        idle["scorer.revision"] = "only a model on the hub has revisions"
    if not kind.load:
        filtering = ("maps.temperature", "maps.guide_blur", "maps.radius_in_patches", "maps.epsilon")
        idle |= dict.fromkeys(filtering, "imported priors are not filtered again")
    if not kind.gives_boxes:
        idle |= dict.fromkeys(("maps.boost", "maps.boost_cap", "maps.boost_rule"), f"{model} gives no boxes")
    if kind.reads_prompts:
        return idle | vlm.idle_on_backend(settings, settings.run.backend)
    return idle | dict.fromkeys(vlm.SETTINGS, f"it is for vision-language models, which {model} is not")
