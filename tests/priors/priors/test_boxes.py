import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fumo_priors.priors.boxes import parse_boxes
from fumo_priors.scorers.vlm.families import box_extent

SEEN, SOURCE = (100, 200), (300, 400)


@pytest.mark.parametrize(
    "reply",
    [
        "[[10, 20, 50, 60]]",
        "[10,20,50,60]",
        '```json\n[\n\t{"bbox_2d": [10, 20, 50, 60], "label": "glare 2"}\n]\n```',
        '[{"x1": 10, "y1": 20, "x2": 50, "y2": 60}]',
        "One area: (10,20),(50,60).",
        "[[10.0, 20.0, 50.0, 60.0], [70, 80, 9",
        "[[50, 60, 10, 20]]",
        "[[10, 20, 50, 60], [10, 20, 50, 60], [5, 5, 5, 90], [900, 900, 950, 950]]",
    ],
)
def test_each_style_of_reply_gives_the_box_in_source_pixels(reply):
    boxes, status = parse_boxes(reply, SEEN, SOURCE)
    np.testing.assert_allclose(boxes, [[20, 60, 100, 180]])
    assert status == "found"


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        ("[]", "none"),
        ("```json\n[ ]\n```", "none"),
        ("There are no visible reflections.", "none"),
        ("[[0, 0, 0, 0]]", "none"),
        ("", "unreadable"),
        ("A cat.", "unreadable"),
        ("[[10, 20, 5", "unreadable"),
        ("[1, 2, 3, 4, 5]", "unreadable"),
        ("[[900, 900, 950, 950]]", "unreadable"),
    ],
)
def test_no_boxes_is_told_from_nonsense(reply, status):
    boxes, found = parse_boxes(reply, SEEN, SOURCE)
    assert (boxes.shape, found) == ((0, 4), status)


def test_units_follow_the_model():
    assert box_extent("qwen2_5_vl", SEEN) == box_extent("Qwen/Qwen2.5-VL-7B-Instruct", SEEN) == SEEN
    assert box_extent("qwen2_vl", SEEN) == box_extent("Qwen/Qwen3-VL-8B-Instruct", SEEN) == (1000, 1000)


_BOXES = st.lists(st.lists(st.integers(-50, 300), min_size=4, max_size=4)).map(json.dumps)


@settings(derandomize=True, database=None, max_examples=300)
@given(_BOXES | st.text("[](),.- 0123456789") | st.text(), st.integers(0, 200))
def test_any_reply_cut_anywhere_gives_boxes_inside_the_photo(reply, cut):
    whole, _ = parse_boxes(reply, SEEN, SOURCE)
    boxes, status = parse_boxes(reply[:cut], SEEN, SOURCE)
    np.testing.assert_array_equal(boxes, whole[: len(boxes)])
    assert (status == "found") == bool(len(boxes))
    assert ((boxes[:, :2] >= 0) & (boxes[:, :2] < boxes[:, 2:]) & (boxes[:, 2:] <= SOURCE[::-1])).all()


@pytest.mark.parametrize("reply", ["[[0.25, 0.5, 0.75, 0.9]]", "[[0, 0, 1, 1]]", "[[10.2, 5, 10.7, 50]]"])
def test_a_reply_in_fractions_is_unreadable(reply):
    boxes, status = parse_boxes(reply, SEEN, SOURCE)
    assert (len(boxes), status) == (0, "unreadable")
