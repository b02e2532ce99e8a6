"""The light models' backbone, and fitting the light scorer's head."""

from ..scorers.light.dinov2 import attend
from ..scorers.light.scorer import Head, HeadConfig, load_backbone, new_head, pin_backbone, pool_to_patches
from ..scorers.light.teaching import Answer, judge, labels_from_evidence, labels_from_truth
