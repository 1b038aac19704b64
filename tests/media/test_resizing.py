"""The faster decoder and resizer give exactly the pixels of plain Pillow, which stored entries were made from."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps
from support.files import SHARED, file_bytes, noise

from prebake._processes import ProcessPool
from prebake.media import images, lanczos, resizing
from prebake.media.colour import to_srgb
from prebake.media.limits import Unusable
from prebake.media.sizing import Framing, Placement
from prebake.store.tensor import RawTensor

LANCZOS = Image.Resampling.LANCZOS


def harsh(random, size):
    """Noise, hard edges that overshoot, or stripes whose halves fall exactly between two levels."""
    width, height = size
    match random.integers(3):
        case 0:
            return random.integers(0, 256, (height, width, 3), np.uint8)
        case 1:
            patches = random.integers(0, 2, (height // 3 + 1, width // 3 + 1, 3), np.uint8) * np.uint8(255)
            return patches.repeat(3, axis=0).repeat(3, axis=1)[:height, :width]
    return np.tile(random.integers(0, 256, (2, 2, 3), np.uint8), (height // 2 + 1, width // 2 + 1, 1))[:height, :width]


def sides(random, least, most):
    return tuple(np.exp(random.uniform(np.log(least), np.log(most + 1), 2)).astype(int).tolist())


def run_within(random, length):
    first, last = sorted(random.integers(length, size=2).tolist())
    return range(first, last + 1)


def cut_by_hand(image, placement):
    left, top = placement.left, placement.top
    crop = image.crop((left, top, left + placement.target[0], top + placement.target[1]))
    return np.asarray(ImageOps.mirror(crop) if placement.flip else crop)


def placed(content, size, flip=False, crops=1):
    return list(Framing(size, flip, crops, 0).place(images.picture_header(content)[0], b""))


def assert_crops(found, whole, placements):
    for crop, placement in zip(found, placements, strict=True):
        np.testing.assert_array_equal(crop, cut_by_hand(whole, placement), strict=True)
        assert crop.flags.c_contiguous


@pytest.fixture
def filtered(monkeypatch):
    """Has an element for each picture that was scaled by matrices."""
    calls = []

    def counted(*arguments):
        calls.append(1)
        return lanczos.apply_filters(*arguments)

    monkeypatch.setattr(resizing, "apply_filters", counted)
    return calls


def test_the_filters_equal_pillow_at_any_scale_box_and_part():
    random = np.random.default_rng(0)
    for case in range(300):
        size = sides(random, 1, 300)
        resized = sides(random, 1, 300)
        if case % 5 == 0:
            size = 2 * resized[0], 2 * resized[1]
        box = (0, 0, *size)
        if case % 3 == 0:
            margins = random.uniform(0, 0.4, 4).tolist()
            box = margins[0], margins[1], size[0] - margins[2], size[1] - margins[3]
        pixels = harsh(random, size)
        columns, rows = run_within(random, resized[0]), run_within(random, resized[1])

        found = lanczos.apply_filters(
            lambda down, across, pixels=pixels: pixels[np.ix_(down, across)],
            lanczos.make_filter(size[0], box[0], box[2], resized[0], columns),
            lanczos.make_filter(size[1], box[1], box[3], resized[1], rows),
        )

        narrowed = Image.fromarray(pixels).resize((resized[0], size[1]), LANCZOS, (box[0], 0, box[2], size[1]))
        expected = np.asarray(narrowed.resize(resized, LANCZOS, (0, box[1], resized[0], box[3])))
        np.testing.assert_array_equal(found, expected[np.ix_(rows, columns)], f"case {case}", strict=True)


def test_crops_equal_those_of_one_call_to_pillow(filtered):
    random = np.random.default_rng(1)
    for case in range(120):
        size = sides(random, 100, 500)
        pixels = harsh(random, size)
        target = sides(random, 90, 300)
        placements = list(Framing(target, case % 2 == 0, 1 + case % 3, case).place(size, b""))
        if placements[0].resized[0] * placements[0].resized[1] > 16 * target[0] * target[1]:
            continue
        box = (0, 0, *size)
        if case % 4 == 0:
            box = (0.25, 0, size[0], size[1] - 0.875)
        image = Image.fromarray(pixels)
        found = resizing.cut_crops(image if case % 5 < 2 else pixels, placements, box)
        assert_crops(found, image.resize(placements[0].resized, LANCZOS, box), placements)
    assert 40 < len(filtered) < 110


@pytest.mark.parametrize("resized", [(250, 199), (250, 200), (250, 201), (300, 299), (301, 299), (350, 300), (40, 300)])
def test_either_side_of_where_pillow_turns_to_the_height_first(resized):
    image = Image.fromarray(noise(0, (300, 300)))
    placements = [Placement(resized, resized, 0, 0, False)]
    assert_crops(resizing.cut_crops(image, placements), image.resize(resized, LANCZOS), placements)


@pytest.mark.parametrize(
    "options",
    [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"progressive": True}, {"keep_rgb": True}],
    ids=str,
)
def test_a_jpeg_has_pillows_pixels_at_every_reduction_without_pillows_decoder(options, monkeypatch):
    content = file_bytes(Image.fromarray(noise(0, (101, 77))).resize((683, 517)), "JPEG", **options)
    for side, reduction in ((517, 1), (200, 1), (128, 2), (60, 4), (20, 8)):
        placements = placed(content, (side, side))
        width, height = placements[0].resized
        image = Image.open(io.BytesIO(content))
        box = image.draft(None, (2 * width, 2 * height))[1]
        assert box[2] == 683 / reduction
        expected = image.resize((width, height), LANCZOS, box)
        with monkeypatch.context() as patch:
            patch.delattr(Image.core, "jpeg_decoder")
            assert_crops(images.decode_picture(content, placements), expected, placements)


def test_a_damaged_jpeg_is_refused_or_has_pillows_pixels():
    random = np.random.default_rng(2)
    whole = file_bytes(Image.fromarray(noise(0, (48, 40))), "JPEG")
    placements = placed(whole, None)
    scan = whole.index(b"\xff\xda") + 14
    refused = [0, 0, 0]
    for case in range(150):
        at = int(random.integers(scan, len(whole)))
        content = (whole[:at], whole[:at] + b"\xff\xd9", whole[:at] + random.bytes(2) + whole[at + 2 :])[case % 3]
        try:
            found = images.decode_picture(content, placements)
        except Unusable:
            refused[case % 3] += 1
        else:
            assert_crops(found, Image.open(io.BytesIO(content)).convert("RGB"), placements)
    assert refused[0] == 50 > refused[1] > 40  # a cut in the last block, before an end mark, is let pass
    assert refused[2] < 25


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize("size", [None, (20, 20), (256, 256), (8, 256)])
def test_a_profile_is_applied_once_and_before_scaling(format, mode, size):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
    swapped = srgb.tobytes().replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")
    image = Image.fromarray(noise(0, (70, 64)))
    content = file_bytes(image.convert(mode) if format == "PNG" else image, format, icc_profile=swapped)
    converted = ImageCms.profileToProfile(Image.open(io.BytesIO(content)).convert("RGB"), io.BytesIO(swapped), srgb)
    placements = placed(content, size)
    assert_crops(
        images.decode_picture(content, placements), converted.resize(placements[0].resized, LANCZOS), placements
    )


def test_a_tensor_is_turned_and_scaled_as_a_file_is(filtered):
    pixels = noise(0, (300, 240))
    placements = list(Framing((128, 128), True, 2, 0).place((240, 300), b""))
    found = images.decode_picture(RawTensor.of(pixels.transpose(2, 0, 1)), placements, turn=6)
    assert_crops(found, Image.fromarray(np.rot90(pixels, -1)).resize((128, 160), LANCZOS), placements)
    assert filtered


def test_the_users_own_limit_on_pixels_neither_applies_nor_changes(monkeypatch, filtered):
    image = Image.fromarray(noise(0, (300, 240)))
    content = file_bytes(image, "BMP")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    found = images.decode_picture(content, placed(content, (150, 120)))
    assert np.array_equal(found[0], image.resize((150, 120), LANCZOS))
    with pytest.raises(Unusable, match="known format"):
        images.picture_header(b"no picture")
    assert Image.MAX_IMAGE_PIXELS == 10
    assert filtered


def test_threads_and_processes_give_the_same_pixels():
    contents = [file_bytes(Image.fromarray(noise(seed, (320 + seed, 240))), "JPEG") for seed in range(12)]
    placements = [placed(content, (128, 128)) for content in contents]
    with ThreadPoolExecutor(4) as threads:
        here = list(threads.map(images.decode_picture, contents, placements))
    with ProcessPool(1, env={"OPENBLAS_NUM_THREADS": "1"}) as pool:
        for crops, content, placement in zip(here, contents, placements, strict=True):
            assert np.array_equal(crops, pool.call(images.decode_picture, content, placement))


@pytest.mark.parametrize(
    "path", sorted(SHARED.glob("coco/images/*.jpg"))[::5], ids=lambda path: getattr(path, "name", "needs ../shared")
)
def test_photographs_equal_pillow(path):
    content = path.read_bytes()
    placements = placed(content, (256, 256), flip=True, crops=2)
    expected = to_srgb(Image.open(io.BytesIO(content))).resize(placements[0].resized, LANCZOS)
    assert_crops(images.decode_picture(content, placements), expected, placements)
