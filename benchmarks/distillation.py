"""How closely a head reproduces a store's evidence: python -m benchmarks.distillation PHOTOS_FOLDER [MODEL]"""

import sys

from fumo_priors import precompute
from fumo_train import synthesize, train

from .harness import scratch


def main(photos, teacher="light"):
    with scratch() as folder:
        synthesize(photos, folder / "pairs", 400, seed=21, size=320)
        store = precompute(folder / "pairs", folder / "teacher.zarr", model=teacher, size=280).store
        figures = train("scorer", store, folder / "head", teacher="evidence", steps=1000).validation
    print(
        f"On held-out scenes: Spearman {figures['teacher_correlation']:.3f}, mean error {figures['teacher_error']:.3f}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
