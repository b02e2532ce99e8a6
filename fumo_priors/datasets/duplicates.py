"""Finding the same picture twice, also after it has been resized or saved again."""

from collections.abc import Sequence

import numpy as np

from ..store.records import SIGNATURE_SIDE

_TOLERANCE = 3  # Grey levels, in every cell of the signature.
_CONTRAST_SHARE = 0.2  # Of the signature's own spread, so that two dark or plain pictures do not match.
_GRIDS, _GRID_STEP, _NEIGHBOURS = 8, 16, 3


def same_picture_labels(signatures: Sequence[bytes], hashes: Sequence[str]) -> np.ndarray:
    """(n,) labels that are equal for files with equal hashes or nearly equal signatures.

    Comparing all pairs would be quadratic. Copies fall into the same cell of at least one of several shifted
    grids, almost surely, so only neighbours within a cell are compared.
    """
    first_with: dict[str, int] = {}
    originals = np.array([first_with.setdefault(key, index) for index, key in enumerate(hashes)], int)
    distinct = np.array(list(first_with.values()), int)
    cells = np.frombuffer(b"".join(signatures), np.uint8).reshape(-1, SIGNATURE_SIDE**2)[distinct]
    cells = cells.astype(np.int16)
    tolerance = np.minimum(_TOLERANCE, _CONTRAST_SHARE * cells.std(axis=1, dtype=np.float32))
    coarse = np.rint(cells.reshape(-1, 8, SIGNATURE_SIDE**2 // 8).mean(axis=2, dtype=np.float32)).astype(np.int64)
    by_total = np.argsort(cells.sum(axis=1))
    probes = cells[:, :: 2 * (SIGNATURE_SIDE + 1)].T.copy()  # A few cells rule out most pairs, and cost far less.

    rng = np.random.default_rng(0)
    pairs = []
    for _ in range(_GRIDS):
        keys = (coarse + rng.integers(_GRID_STEP, size=8)) // _GRID_STEP @ 32 ** np.arange(8)
        order = by_total[np.argsort(keys[by_total], kind="stable")]
        keys = keys[order]
        for gap in range(1, _NEIGHBOURS + 1):
            share_a_cell = keys[gap:] == keys[:-gap]
            one, other = order[gap:][share_a_cell], order[:-gap][share_a_cell]
            for probe in probes:
                near = np.abs(probe[one] - probe[other]) < _TOLERANCE
                one, other = one[near], other[near]
            close = np.abs(cells[one] - cells[other]).max(axis=1, initial=0) < tolerance[one]
            pairs.append(np.stack([distinct[one[close]], distinct[other[close]]]))

    return components(len(hashes), np.concatenate(pairs, axis=1))[originals]


def components(count: int, links: np.ndarray) -> np.ndarray:
    """(count,): for each item, the lowest one that the (2, n) `links` connect it with."""
    if not links.size:  # Then a summary is spared importing SciPy.
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(count, count))
    labels = connected_components(graph, directed=False)[1]
    return np.unique(labels, return_index=True)[1][labels]
