import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as reference
from pycocotools.coco import COCO
from support.archives import scanned
from support.files import cli, put, reasons

import prebake
from prebake import InputError, encoders
from prebake.media.segments import draw_segments
from prebake.sources import Coco

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
points = st.tuples(st.floats(-9, 40), st.floats(-9, 30)) | st.tuples(st.integers(-2, 33), st.integers(-2, 22))


@given(st.lists(st.lists(points, min_size=3, max_size=8), min_size=1, max_size=3))
def test_polygons_equal_pycocotools(outlines):
    polygons = [[value for point in outline for value in point] for outline in outlines]
    expected = reference.decode(reference.merge(reference.frPyObjects(polygons, 20, 31)))
    assert np.array_equal(draw_segments([polygons], 20, 31), expected)


@given(st.integers(0, 999), st.sampled_from([0, 0.01, 0.5, 0.99, 1]))
def test_packed_runs_equal_pycocotools(seed, share):
    mask = np.asfortranarray(np.random.default_rng(seed).random((37, 53)) < share, np.uint8)
    packed = reference.encode(mask)
    assert np.array_equal(draw_segments([packed | {"counts": packed["counts"].decode()}], 37, 53), mask)


@pytest.mark.parametrize("categories", [None, ["person", 3]])
def test_real_instances_equal_pycocotools(shared, categories):
    theirs = COCO(shared / "coco" / "instances.json")
    ours = scanned(
        Coco(shared / "coco" / "images", instances=shared / "coco" / "instances.json", categories=categories)
    )
    assert len(ours.items) == 55
    for id, image in theirs.imgs.items():
        expected = np.zeros((image["height"], image["width"]), np.uint8)
        for note in theirs.loadAnns(theirs.getAnnIds([id], [1, 3] if categories else [])):
            expected |= theirs.annToMask(note)
        assert np.array_equal(ours.by_id[image["file_name"]].inputs["mask"].load().array(), expected)


def test_a_coco_folder_is_detected_and_built(shared, cache):
    result = cli("build", shared / "coco", cache, "--pixels", "--size", 64, "--buckets", "--json")
    assert "COCO captions from captions.json" in result.stderr
    assert sum("mask is empty" in reason for _, reason in json.loads(result.stdout)["warnings"]) == 2
    theirs, table = COCO(shared / "coco" / "captions.json"), prebake.open(cache).table.to_pylist()
    expected = {
        theirs.imgs[id]["file_name"]: [note["caption"].strip() for note in notes]
        for id, notes in theirs.imgToAnns.items()
    }
    assert {row["id"]: row["captions"] for row in table} == expected


def annotate(path, names, notes):
    images = [{"id": at, "file_name": name, "height": 8, "width": 8} for at, name in enumerate(names)]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"images": images, "annotations": notes, "categories": [{"id": 1, "name": "cat"}]}))
    return path


def test_the_published_layout_has_splits(src):
    for part in ("train2017", "val2017"):
        put(src / part / f"{part}.jpg", 0)
        annotate(src / "annotations" / f"captions_{part}.json", [f"{part}.jpg"], [{"image_id": 0, "caption": part}])
    scan = scanned(src)
    assert [(item.split, *item.captions) for item in scan.items] == [("train", "train2017"), ("val", "val2017")]
    assert scan.warnings == []


def test_boxes_malformed_segments_and_strays(src, cache, tmp_path):
    shapes = [
        {"bbox": [0, 0, 4, 8]},
        {"segmentation": {"size": [8, 8], "counts": [1, 2]}},
        {"segmentation": [[0, 0, 1e9, 0, 5, 5]]},
    ]
    notes = [{"image_id": at, "category_id": 1, **shape} for at, shape in enumerate(shapes)]
    path = annotate(tmp_path / "i.json", ["0.png", "1.png", "2.png", "gone.png"], notes)
    for number in range(4):
        put(src / f"{number}.png", number, (8, 8))
    report = prebake.build(Coco(src, instances=path), cache, encoders=encoders.Mask(), max_rejected=1)
    assert prebake.open(cache)[0]["mask"].item() == 0.5
    assert "do not fill 8x8" in reasons(report.rejected, "1.png")
    assert "longer than" in reasons(report.rejected, "2.png")
    assert {id for id, _ in report.warnings} == {"3.png", "gone.png"}
    with pytest.raises(InputError, match=r"no category dgo\. There are cat"):
        scanned(Coco(src, instances=path, categories=["dgo"]))
    with pytest.raises(InputError, match="not a COCO captions file"):
        scanned(Coco(src, path))
