import base64
import io
import json
import os
import re
import shlex
import shutil
from fnmatch import fnmatchcase
from html import unescape

import numpy as np
import pytest
import torch
from PIL import Image
from support import models, pipelines
from support.damage import flip, sign
from support.files import cli, fill, put, shards
from support.functions import letters
from support.items import Given
from support.videos import film

import prebake
from prebake import encoders, sources
from prebake.maintenance.report.panels import disk_usage
from prebake.sources.base import Item

HOSTILE = "</p><script>window.broken=1</script><img src=x onerror='window.broken=1'>\"&amp;\x1b[2J"


def report(cache, *flags):
    result = cli("report", cache, "-o", cache.parent / "page.html", *flags)
    assert result.exit_code == 0, result.stderr
    return (cache.parent / "page.html").read_text(encoding="utf-8")


def pictures(page, label):
    found = re.findall(rf'src="data:image/webp;base64,([^"]*)" alt="{label}"', page)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(each))).convert("RGB")).astype(int) for each in found]


def test_the_crop_is_shown_while_the_source_is_what_was_encoded(src, cache, saved, tmp_path):
    stripes = np.zeros((64, 192, 3), np.uint8)
    stripes[:, 64:128, 1] = 200
    put(src / "a.png", stripes)
    wanted = [encoders.from_pipeline(saved / "sd"), encoders.Features(saved / "dinov2")]
    prebake.build(src, cache, encoders=wanted, size=64)
    prebake.build(src, cache, encoders=wanted, size=64)  # by now the file is old enough for the memo
    page = report(cache)
    assert np.abs(pictures(page, "crop")[0] - (0, 200, 0)).max() < 5
    assert [pictures(page, label)[0].shape for label in ("latents, decoded", "features")] == [(64, 64, 3), (8, 8, 3)]
    moved = src.rename(tmp_path / "moved")
    assert not pictures(report(cache), "crop")
    assert pictures(report(cache, "--source", moved), "crop")
    put(moved / "a.png", 0)
    assert not pictures(report(cache, "--source", moved), "crop")


def test_a_copied_caches_hints_lead_nowhere_new(src, cache, tmp_path):
    fill(src, 1)
    prebake.build(src, cache, encoders=encoders.Function("x", lambda image: image[:, 0, 0]))
    shutil.copytree(src, tmp_path / "private")
    sign(cache / "prebake-build.json", {"format": 1, "precisions": {}, "hints": {"": "../private"}})
    assert not pictures(report(cache), "crop")


def test_latents_without_their_vae_are_components_with_true_statistics(src, cache, tmp_path):
    fill(src, 3)
    prebake.build(src, cache, encoders=encoders.Latents(models.vae()))
    page, latents = report(cache), prebake.open(cache).to_dict()["latents"].float()
    assert [each.shape for each in pictures(page, "latents")] == [(8, 8, 3)] * 3
    assert f"{latents[:, 2].mean():+.2f} ± {latents[:, 2].std(correction=0):.2f}" in page
    assert len(pictures(report(cache, "--vae", models.save(tmp_path / "right", models.vae())), "latents, decoded")) == 3
    wrong = models.save(tmp_path / "wrong", models.vae(1))
    assert "weights differ" in cli("report", cache, "-o", tmp_path / "a.html", "--vae", wrong).stderr


def test_clips_show_their_frames(src, cache, tmp_path):
    film(src / "a.mp4", 20)
    vae = models.save(tmp_path / "wan", pipelines.make("wan").vae)
    prebake.build(src, cache, encoders=encoders.Latents(vae), clips=prebake.Clips(9, take="chunks"))
    page = report(cache, "--vae", vae)
    bars = [np.packbits(each[16, 4::8, 0] > 128)[0] for each in pictures(page, "frame 8")]
    assert (bars, len(pictures(page, "latents, decoded")), "Duplicates" in page) == ([8, 17], 2, False)


def test_problems_come_first_and_sharing_is_counted(src, cache, saved, tmp_path):
    paths = fill(src, 6)
    paths[0].write_bytes(b"")
    shutil.copy(paths[1], paths[2])
    put(paths[3], 3, (16, 16), "cat " * 30)
    (src / "004.txt").unlink()
    put(tmp_path / "masks" / "005.png", (0, 0, 0))
    wanted = [encoders.Pixels(), encoders.Mask(), encoders.Text(saved / "t5")]
    prebake.build(sources.Folder(src, masks=tmp_path / "masks"), cache, encoders=wanted, size=64)
    flip(shards(cache, "pixels")[0], -1)
    page = report(cache)
    found = dict(re.findall(r"<summary><b>(\d+)</b>([^<]*)", page)[at][::-1] for at in range(8))
    singles = ["Rejected", "Empty masks", "Missing captions", "Truncated captions", "Upscaled pictures", "Duplicates"]
    assert found == dict.fromkeys(singles, "1") | {"Missing masks": "4", "Damaged, of the rows shown": "1"}
    assert cli("report", cache, "-o", cache / "prebake.json").exit_code == 1
    assert page.index('id="problems"') < page.index('id="buckets"') < page.index('id="rows"')
    assert "saved 13.2 kB" in page  # a picture of 12,288 bytes, three masks of 256, and the empty caption's 128
    assert "fails its checksum" in page


def test_a_large_cache_is_sampled(cache):
    tensors = {"pixels": torch.randint(256, (5000, 3, 8, 8), dtype=torch.uint8), "score": torch.zeros(5000)}
    prebake.build(sources.Tensors(tensors), cache, val=2)
    page = report(cache, "--rows", 40)
    assert 38 <= page.count("<article") <= 40
    assert len(page) < 80_000
    assert "from 5,000 rows" in page
    assert 'data-split="val"' in page


def test_text_stays_text(cache):
    prebake.build(sources.Dataset([{"x": torch.zeros(1), "caption": HOSTILE, "label": HOSTILE}]), cache)
    page = report(cache)
    assert (page.count("<script>"), "<img" in page, "\x1b" in page) == (1, False, False)
    assert HOSTILE[:-4] in unescape(page)
    assert "\x1b" not in cli("info", cache).stdout


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("PREBAKE_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=path)
        yield launched
        launched.close()


def test_the_page_in_a_browser(browser, src, cache, tmp_path):
    for number in range(6):
        name = "<b onload='x'>.png" if number == 5 and os.name == "posix" else f"{number}.png"
        put(src / name, number, [(128, 64), (64, 64)][number % 2], ["A Cat\nsecond view", "a dog", HOSTILE][number % 3])
    put(tmp_path / "masks" / "1.png", (255, 255, 255))
    cli("build", src, cache, "--pixels", "--masks", tmp_path / "masks", "--size", 64, "--buckets", "--val", 2)
    page, trouble = opened(browser, cache)

    def shown():
        ids = page.locator(".card:visible .id").all_text_contents()
        assert page.text_content("#count") == str(len(ids))
        return ids

    assert len(shown()) == 6
    page.fill("#text", "VIEW cat")
    assert shown() == ["0.png", "3.png"]
    page.click("button.line:has-text('64x64')")
    assert shown() == ["3.png"]
    page.fill("#text", "")
    page.select_option("#bucket", "")
    page.select_option("#split", "val")
    assert shown() == prebake.open(cache, "val").table["id"].to_pylist()
    page.select_option("#split", "")
    page.check("#flagged")
    assert len(shown()) == 5
    page.uncheck("#masks")
    assert page.locator(".mask:visible").count() == 0
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth) && !window.broken")
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert trouble == [], json.dumps(trouble, default=str)


def opened(browser, cache):
    """The report in a browser, and a list that collects its errors and whatever it tries to load."""
    report(cache)
    page, trouble = browser.new_page(), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("request", lambda request: request.url.startswith(("data:", "file:")) or trouble.append(request.url))
    page.goto((cache.parent / "page.html").as_uri())
    return page, trouble


def saved_patterns(page):
    with page.expect_download() as download:
        page.click("#save")
    assert download.value.suggested_filename == "exclude.txt"
    lines = [line.strip() for line in download.value.path().read_text("utf-8").splitlines()]
    return [line for line in lines if line and not line.startswith("#")]


def test_marks_are_made_by_mouse_and_keyboard_and_survive_filtering(browser, src, tmp_path):
    fill(src, 4)
    cache = tmp_path / "my cache"
    prebake.build(src, cache, encoders=encoders.Pixels(), size=prebake.Buckets([16, 32]))
    page, trouble = opened(browser, cache)
    assert page.is_disabled("#save")
    page.locator(".stage").nth(3).click()
    page.locator(".mark input").first.focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Space")
    page.fill("#text", "002")
    page.click(".card:visible .mark")
    assert (page.text_content("#marked"), saved_patterns(page)) == ("3 marked", ["001.png", "002.png", "003.png"])
    page.click(".card:visible .stage")
    page.fill("#text", "")
    page.check("#only-marked")
    assert page.locator(".card:visible .id").all_text_contents() == ["001.png", "003.png"]
    assert shlex.split(page.text_content("#command")) == [
        "prebake",
        "update",
        str(cache),
        "--exclude-from",
        "exclude.txt",
    ]
    page.click("#clear")
    assert (page.locator(".card:visible").count(), page.locator(".mark :checked").count()) == (4, 0)
    assert trouble == []


def test_each_saved_pattern_matches_its_own_id_alone(browser, cache):
    awkward = ["a[1].jpg", "*", "a?c", "#1", " a", "a ", "  ", "\u3000a\xa0", "\ufeffa", "[!a]", "a@512", "a#3", "猫\\"]
    awkward += ["one\ntwo\r", "\ttab\x00", "x\u2028y\x85", HOSTILE]
    bystanders = ["a", "a1.jpg", "abc", "1", "b", "one", "two"]
    prebake.build(Given(Item(id, {}, ("a cat",)) for id in awkward + bystanders), cache, encoders=letters())
    ids = prebake.open(cache).table["id"].to_pylist()
    assert ids == awkward + bystanders
    page, trouble = opened(browser, cache)
    for box in page.locator(".mark input").all()[: len(awkward)]:
        box.press("Space")
    matched = [[id for id in ids if fnmatchcase(id, pattern)] for pattern in saved_patterns(page)]
    assert matched == [[id] for id in awkward]
    assert (page.evaluate("window.broken"), trouble) == (None, [])


def test_marking_a_clip_marks_its_whole_video(browser, src, cache):
    film(src / "a.mp4", 10)
    film(src / "b.mp4", 12)
    options = {"size": prebake.Buckets([16, 32]), "clips": prebake.Clips(5, take="chunks")}
    prebake.build(src, cache, encoders=encoders.Pixels(), **options)
    page, _ = opened(browser, cache)
    page.get_by_label("Leave out the whole video: b.mp4#1").check()
    assert page.locator(".marked .id").all_text_contents() == ["b.mp4#0", "b.mp4#1"]
    assert (page.text_content("#marked"), saved_patterns(page)) == ("1 marked (1 video, with all its clips)", ["b.mp4"])


def cards(page):
    return re.findall(r"<article.*?</article>", page, re.DOTALL)


def test_references_are_beside_their_target_in_their_own_shape(src, cache, saved, tmp_path):
    fill(src, 2)
    put(tmp_path / "inputs" / "000_0.png", (0, 200, 0), (96, 48))
    put(tmp_path / "inputs" / "000_1.png", (200, 0, 0), (48, 64))
    for _ in range(2):  # the second time, the files are old enough for the memo
        source = sources.Folder(src, references=tmp_path / "inputs")
        prebake.build(source, cache, encoders=encoders.Latents(saved / "vae"), reference_size="own")
    first, second = cards(report(cache))
    (green,), (red,) = (pictures(first, f"reference {number}") for number in (0, 1))
    assert (green.shape, red.shape) == ((48, 96, 3), (64, 48, 3))
    assert np.abs(green - (0, 200, 0)).max() < 5
    assert "reference" not in second.partition("<h3>")[0]
    assert [own.stored for own in disk_usage(prebake.open(cache)._snapshot)][2:] == [2 * 4 * 6 * 12, 2 * 4 * 8 * 6]
    shutil.rmtree(tmp_path / "inputs")
    assert pictures(report(cache), "reference_1_latents, decoded")[0].shape == (64, 48, 3)


def test_a_pictures_sizes_share_a_card_also_in_a_sample(src, cache):
    fill(src, 9, (48, 48))
    prebake.build(src, cache, encoders=encoders.Pixels(), size=prebake.Buckets([16, 32, 64]))
    assert len(cards(report(cache))) == 9
    page = report(cache, "--rows", 4)
    assert 0 < len(cards(page)) <= 4
    for card in cards(page):
        assert re.findall("<b>(@.*?)</b> (.*?)<", card) == [("@16", "16x16"), ("@32", "32x32"), ("@64", "64x64")]
        assert "upscaled from 48x48 to 64x64" in card
    assert "copy of" not in page


def test_each_caption_has_its_own_warning(src, cache, saved):
    put(src / "a.png", 0, caption="\n".join([*(f"cat {number}" for number in range(9)), "dog " * 20]))
    rules = prebake.CaptionRules("photo", keep_trigger=True)
    prebake.build(src, cache, encoders=encoders.Text(saved / "t5"), caption_rules=rules, prompts=[HOSTILE])
    (card,) = cards(page := report(cache))
    told = re.findall(r'<p class="(caption|flag)[^>]*>(.*?)</p>', card)
    assert [kind for kind, _ in told] == ["caption"] * 9 + ["flag"]
    assert (told[-2][1][:9], told[-1][1]) == ("photo dog", "its caption was truncated from 22 tokens to 16")
    assert "9 more, <b>1 with a warning" in card
    assert "Caption dropout leaves: photo<" in card
    assert "Validation prompts" in page
    assert "<script>window" not in page
