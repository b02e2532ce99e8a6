"""Sources, scenes and splits."""

from ..datasets.layouts import MIXED_FOLDERS, pair_folder
from ..datasets.manifest import Entry, manifest_bytes, read_manifest
from ..datasets.photos import Photo, list_photos
from ..datasets.roles import folded
from ..datasets.scenes import Shown, find_overlap, origin_mark, scene_labels, shown_in
from ..datasets.sources import Source, read_source
from ..datasets.splits import hold_out
from ..datasets.tree import IMAGE_SUFFIXES, SYNTHESIS_MANIFEST, SYNTHESIS_RECORD
