"""Precompute, read and inspect reflection priors."""

from typing import TYPE_CHECKING

from .lazy import lazy_attributes

if TYPE_CHECKING:
    from .errors import DamagedStore as DamagedStore
    from .errors import FumoError as FumoError
    from .export import export_store as export_store
    from .manifest_job import make_manifest as make_manifest
    from .pipeline import precompute as precompute
    from .report.inspection import inspect_store as inspect_store
    from .sources import Folders as Folders
    from .store.reader import Sample as Sample
    from .store.reader import Store as Store
    from .store.reader import open_store as open_store

_MODULES = {
    "DamagedStore": "errors",
    "Folders": "sources",
    "FumoError": "errors",
    "Sample": "store.reader",
    "Store": "store.reader",
    "export_store": "export",
    "inspect_store": "report.inspection",
    "make_manifest": "manifest_job",
    "open_store": "store.reader",
    "precompute": "pipeline",
}
__all__ = list(_MODULES)
__getattr__ = lazy_attributes(__name__, _MODULES)
