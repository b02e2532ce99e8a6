"""All that `fumo_train` uses of this package besides its public names: here, and in the three modules beside this.

They are apart only so that a command does not import torch or transformers without need.
"""

from ..errors import BadInput
from ..images.metadata import jpeg_like, png_like, read_marks
from ..images.pixels import (
    Picture,
    content_hash,
    decode,
    encode,
    fit_long_side,
    fit_short_side,
    open_picture,
    read_bytes,
    read_image,
    resample,
    resize,
)
from ..images.png import text_chunk, with_chunks
from ..images.png import texts as png_texts
from ..priors.extra import fit_extra, is_extra_name, read_extra, resize_extra
from ..priors.gate import BETA_MAX, gate, high_frequency
from ..priors.residual import residual_of
from ..runtime.files import (
    claim_folder,
    exists,
    expanded,
    flush_to_disk,
    is_vacant,
    local_output,
    lock_of,
    remove_partial_files,
    replaceable,
    replacing,
    sole_writer,
    write_whole,
)
from ..runtime.local_names import hide_paths, is_stand_in, require_path
from ..runtime.progress import counted, first_few, log, progress_bar
from ..runtime.threads import thread_count
from ..runtime.weights import (
    BEST,
    LATEST,
    RUN_FORMAT,
    files_digest,
    local_weights,
    read_description,
    weights_file,
    weights_hash,
)
from ..settings import (
    LIGHT,
    Backend,
    Count,
    Few,
    MapSettings,
    Positive,
    ScorerIdentity,
    Settings,
    Shape,
    Table,
    Tables,
    announce,
    changed,
    combine,
    fingerprint,
    option_tables,
    read_config,
    refuse_idle,
)
