"""Models by their names on the hub, through the hub's real client and a stand-in for its server."""

import hashlib
import json
import pickle
import shutil
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.utils import close_session
from support import checkpoints, models, pipelines
from support.files import assert_same, cli, fill, rows
from support.serving import Quiet, served

import prebake
from prebake import InputError, encoders
from prebake.builder.recipe import Options, Recipe
from prebake.encoders.base import CPU, Environment
from prebake.encoders.models.finding import Location, in_hub_cache
from prebake.errors import MissingExtraError, NotFoundError
from prebake.store.memo import Memo

pytestmark = pytest.mark.servers
VAE = "vae/diffusion_pytorch_model"


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def index(*shards):
    return json.dumps({"weight_map": dict(enumerate(shards))}).encode()


def sha(content):
    return hashlib.sha1(content).hexdigest()


class Hub:
    def __init__(self):
        self.revisions, self.commits, self.gated, self.requests = {}, {}, set(), []
        self.down = False

    def push(self, name, files, branch="main"):
        commit = sha(repr(files).encode())
        self.commits[commit] = files
        self.revisions.setdefault(name, {}).update({branch: commit, commit: commit})
        return commit

    def weights_sent(self):
        paths = [path.split("/", 5)[5] for method, path in self.requests if method == "GET" and "/resolve/" in path]
        return sorted(path for path in paths if path.endswith((".safetensors", ".bin")))

    def answer(self, method, url):
        """A status, headers and a body."""
        self.requests.append((method, path := urlsplit(url).path))
        if self.down:
            return 503, {}, b""
        owner, name, action, revision, *file = map(unquote, path.removeprefix("/api/models").split("/")[1:])
        name = f"{owner}/{name}"
        if name not in self.revisions:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if not (commit := self.revisions[name].get(revision)):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.commits[commit]
        if action == "revision":
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return 200, {}, json.dumps(info).encode()
        if action == "tree":
            tree = [{"type": "file", "path": file, "size": len(body), "oid": sha(body)} for file, body in files.items()]
            return 200, {}, json.dumps(tree).encode()
        if name in self.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        body = files["/".join(file)]
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{sha(body)}"'}, body


def handler_of(hub):
    class Handler(Quiet):
        def do_GET(self):
            status, headers, body = hub.answer(self.command, self.path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    return Handler


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    with served(tmp_path, handler_of(hub)) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url.rstrip("/"))
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub
        close_session()


@pytest.fixture
def go_offline(hub, monkeypatch):
    def go():
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        hub.requests.clear()

    return go


@pytest.fixture(scope="module")
def sd3(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("sd3"), pipelines.make("sd3"))


def with_another_vae(files, folder):
    other = models.seeded(lambda: type(models.vae()).from_config(json.loads(files["vae/config.json"])), seed=5)
    return files | {f"{VAE}.safetensors": files_of(models.save(folder, other))["diffusion_pytorch_model.safetensors"]}


def chosen(*arguments, **options):
    files, variant = Location(*arguments, **options).weights()
    return [file.name for file in files], variant


def test_a_pipeline_is_fetched_without_its_denoiser_and_then_costs_one_request(
    hub, go_offline, sd3, src, cache, tmp_path
):
    def build(model, cache):
        return prebake.build(src, cache, encoders=encoders.from_pipeline(model), size="auto").encoded

    fill(src, 1)
    commit = hub.push("me/sd3", files_of(sd3))
    build("me/sd3", cache)
    networks = ["text_encoder", "text_encoder_2", "text_encoder_3", "vae"]
    assert [file.split("/")[0] for file in hub.weights_sent()] == networks
    build(sd3, tmp_path / "direct")
    assert_same(rows(cache), rows(tmp_path / "direct"))

    hub.requests.clear()
    assert not any(build("me/sd3", cache).values())
    assert hub.requests == [("GET", "/api/models/me/sd3/revision/main")]

    go_offline()
    assert not any(build("me/sd3", cache).values())
    assert in_hub_cache("me/sd3/vae").parts[-2:] == (commit, "vae")
    assert Path(hf_hub_download("me/sd3", "model_index.json")).parent.name == commit
    assert not hub.requests


def test_a_build_and_its_workers_keep_to_one_commit_and_the_next_build_moves_on(hub, sd3, tmp_path, monkeypatch):
    def recipe(encoders):
        return Recipe(Options(), encoders, [], None, {}, Memo(), item_inputs=["image"], asked=[])

    def fingerprints(recipe):
        return [encoder.fingerprint for encoder in recipe.prepare(CPU)]

    class Pushing(encoders.Pixels):
        def _prepare(self, environment):
            hub.push("me/sd3", with_another_vae(files_of(sd3), tmp_path / "other"))
            return super()._prepare(environment)

    hub.push("me/sd3", files_of(sd3))
    (latents,) = encoders.from_pipeline("me/sd3", text=False)
    wanted = [latents, encoders.Latents("me/sd3", name="again")]
    first = recipe([latents, Pushing(), wanted[1]])
    before = fingerprints(first)[::2]
    assert before == fingerprints(recipe([*encoders.from_pipeline(sd3, text=False), encoders.Latents(sd3)]))

    hub.requests.clear()
    workers = pickle.loads(pickle.dumps(Recipe(**vars(first) | {"encoders": wanted})))
    with monkeypatch.context() as patch:
        patch.delattr("huggingface_hub.constants")  # as in a new process, where the package is still lazy
        assert fingerprints(workers) == before
    assert not hub.requests
    assert set(fingerprints(recipe(wanted))).isdisjoint(before)


def test_encoders_that_hold_an_older_commits_config_are_refused(hub, sd3, src, cache):
    fill(src, 1)
    files = files_of(sd3)
    hub.push("me/sd3", files)
    wanted = encoders.from_pipeline("me/sd3", text=False)
    prebake.build(src, cache, encoders=wanted)
    hub.push("me/sd3", files | {"transformer/config.json": b'{"sample_size": 2}'})
    for _ in range(2):
        with pytest.raises(InputError, match=r"transformer/config\.json has changed on the hub"):
            prebake.build(src, cache, encoders=wanted)


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub, go_offline, saved):
    def read(revision):
        return (Location("me/model", "vae", revision).settings() / "config.json").read_text()

    old = hub.push("me/model", {"vae/config.json": b"old"})
    hub.push("me/model", {"vae/config.json": b"new"})
    hub.push("me/model", {"vae/config.json": b"proposed"}, "refs/pr/1")
    expected = {None: "new", old: "old", "refs/pr/1": "proposed"}
    assert {revision: read(revision) for revision in expected} == expected
    with pytest.raises(NotFoundError, match="has no branch, tag or commit 'v2'"):
        read("v2")
    go_offline()
    assert {revision: read(revision) for revision in expected} == expected
    for revision, text in expected.items():
        assert (in_hub_cache(Location("me/model", "vae", revision).label) / "config.json").read_text() == text
    with pytest.raises(NotFoundError, match=r"at 'v2' is neither a folder here nor downloaded, and HF_HUB_OFFLINE"):
        read("v2")
    with pytest.raises(InputError, match="is a folder, and revision is for models on the hub"):
        Location(saved / "vae", revision="main").settings()
    for bad in ("", "../x", 3):
        with pytest.raises(InputError, match="revision must be"):
            read(bad)


def test_the_command_takes_a_revision_and_a_variant(hub, saved, src, cache, tmp_path):
    fill(src, 1)
    files = files_of(saved / "sd")
    hub.push("me/sd", files)
    other = with_another_vae(files, tmp_path / "other")[f"{VAE}.safetensors"]
    hub.push("me/sd", files | {f"{VAE}.fp16.safetensors": other}, "v2")
    result = cli("build", src, cache, "--model", "me/sd", "--revision", "v2", "--variant", "fp16")
    assert result.exit_code == 0, result.stderr
    assert hub.weights_sent() == ["text_encoder/model.safetensors", f"{VAE}.fp16.safetensors"]
    report = prebake.build(src, cache, encoders=encoders.from_pipeline("me/sd"), size="auto")
    assert report.encoded == {"latents": 1, "text": 0}


def test_a_hub_that_is_down_is_asked_once(hub, caplog):
    hub.push("me/model", {"model.safetensors": b"", "config.json": b"{}"})
    expected = chosen("me/model")
    hub.down, hub.requests = True, []
    assert chosen("me/model") == expected
    assert len(hub.requests) == 1
    assert "using what is downloaded" in caplog.text
    with pytest.raises(NotFoundError, match=r"503.*Check the name, the connection"):
        chosen("me/other")


COPIES = {
    "vae/config.json": b"{}",
    f"{VAE}.safetensors": b"whole",
    f"{VAE}.bin": b"pickled",
    f"{VAE}.fp16.safetensors": b"whole fp16",
    f"{VAE}.safetensors.index.fp16.json": index("diffusion_pytorch_model.fp16-00001-of-00001.safetensors"),
    f"{VAE}.fp16-00001-of-00001.safetensors": b"shard fp16",
    f"{VAE}.safetensors.old.index.json": index("diffusion_pytorch_model-00001-of-00001.old.safetensors"),
    f"{VAE}-00001-of-00001.old.safetensors": b"shard old",
    "text_encoder/config.json": b'{"model_type": "t5"}',
    "text_encoder/model.safetensors": b"text",
    "text_encoder/model.safetensors.index.json": index("model-00001-of-00001.safetensors"),
    "text_encoder/model-00001-of-00001.safetensors": b"text shard",
    "text_encoder/model.safetensors.index.bf16.json": index("model.bf16-00001-of-00001.safetensors"),
    "text_encoder/model.bf16-00001-of-00001.safetensors": b"text shard bf16",
    "unet/diffusion_pytorch_model.non_ema.safetensors": b"denoiser",
}


@pytest.mark.parametrize(
    ("component", "asked", "given", "file"),
    [
        ("vae", None, None, "diffusion_pytorch_model.safetensors"),
        ("vae", "fp16", "fp16", "diffusion_pytorch_model.fp16-00001-of-00001.safetensors"),
        ("vae", "old", "old", "diffusion_pytorch_model-00001-of-00001.old.safetensors"),
        ("vae", "non_ema", None, "diffusion_pytorch_model.safetensors"),
        ("text_encoder", "fp16", None, "model.safetensors"),
        ("text_encoder", "bf16", "bf16", "model.bf16-00001-of-00001.safetensors"),
    ],
)
def test_one_copy_of_the_weights_is_fetched(hub, go_offline, component, asked, given, file):
    hub.push("me/model", COPIES)
    names, variant = chosen("me/model", component, variant=asked)
    assert (variant, hub.weights_sent()) == (given, [f"{component}/{file}"])
    assert file in names
    go_offline()
    assert chosen("me/model", component, variant=asked) == (names, variant)


def test_a_mistyped_variant_is_refused(hub, saved):
    hub.push("me/model", COPIES)
    with pytest.raises(InputError, match=r"no weights of the variant 'fp61'\. It has bf16, fp16, non_ema, old\."):
        chosen("me/model", "vae", variant="fp61")
    with pytest.raises(InputError, match="only plain ones"):
        chosen(saved / "sd", "vae", variant="fp16")
    assert not hub.weights_sent()


def test_offline_after_a_download_of_one_variant(hub, go_offline, caplog):
    hub.push("me/model", COPIES)
    snapshot_download("me/model", allow_patterns=["*/config.json", "*fp16*"])
    go_offline()
    assert chosen("me/model", "vae")[1] == "fp16"
    assert "--variant fp16" in caplog.text
    with pytest.raises(NotFoundError, match=r"lacks .*old.*, and HF_HUB_OFFLINE is set"):
        chosen("me/model", "vae", variant="old")


def test_half_a_download_is_finished_or_refused(hub, go_offline):
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    tokenizer = {"tokenizer/vocab.json": b"{}", "tokenizer/merges.txt": b""}
    files = {"model.safetensors.index.json": index(*shards), shards[0]: b"1", shards[1]: b"2", **tokenizer}
    for name in ("me/finished", "me/left"):
        hub.push(name, files)
        folder = snapshot_download(name, ignore_patterns=[shards[1], "*.txt"])
    hub.requests.clear()
    assert chosen("me/finished")[0][:2] == shards
    assert hub.weights_sent() == shards[1:]
    go_offline()
    for name in ("me/left", folder):
        with pytest.raises(NotFoundError, match=f"lacks {shards[1]}"):
            chosen(name)
    with pytest.raises(NotFoundError, match=r"not downloaded whole.*merges\.txt"):
        Location("me/left", "tokenizer").settings()


@pytest.mark.parametrize("kind", ["vae", "t5"])
def test_the_files_that_are_chosen_are_those_that_the_library_loads(tmp_path, kind):
    """A folder has seed 0 in one file, seed 1 in shards, and seed 2 in shards of a variant."""

    def weights(model):
        encoder = encoders.Latents(model) if kind == "vae" else encoders.Text(model, models.word_tokenizer())
        return encoder._prepare(Environment(CPU)).settings["weights"]

    make, folder = getattr(models, kind), tmp_path / "all"
    for seed, options in enumerate([{}, {"max_shard_size": "30KB"}, {"max_shard_size": "30KB", "variant": "bf16"}]):
        make(seed).save_pretrained(tmp_path / str(seed), **options)
        shutil.copytree(tmp_path / str(seed), folder, dirs_exist_ok=True)
    names, _ = chosen(folder)
    (seed,) = [seed for seed in range(2) if all((tmp_path / str(seed) / name).exists() for name in names)]
    assert weights(folder) == weights(make(seed))
    assert weights(Location(folder, variant="bf16")) == weights(tmp_path / "2") == weights(make(2))


def test_a_choice_among_variants_that_are_other_weights_is_the_users(tmp_path):
    for variant in ("ema", "non_ema"):
        (tmp_path / f"model.{variant}.safetensors").touch()
    with pytest.raises(InputError, match="only of the variants ema, non_ema"):
        chosen(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [("me/gated", "is gated. Accept its terms at"), ("me/mistyped", "has none of that name")]
)
def test_a_later_encoders_repository_is_checked_before_any_weights(hub, saved, src, cache, name, message):
    fill(src, 1)
    hub.push("me/vae", files_of(saved / "vae"))
    hub.push("me/gated", files_of(saved / "t5"))
    hub.gated.add("me/gated")
    with pytest.raises(NotFoundError, match=message):
        prebake.build(src, cache, encoders=[encoders.Latents("me/vae"), encoders.Text(name)])
    assert not hub.weights_sent()


@pytest.mark.parametrize("module", ["sentencepiece", "google.protobuf", "diffusers", "transformers"])
def test_a_missing_library_is_reported_before_any_weights(hub, sd3, src, cache, monkeypatch, module):
    fill(src, 1)
    files = files_of(sd3)
    files["tokenizer_3/spiece.model"] = files.pop("tokenizer_3/tokenizer.json")
    hub.push("me/sd3", files)
    wanted = encoders.from_pipeline("me/sd3")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf"needs {module.removeprefix('google.')}.*prebake\[models\]"):
        prebake.build(src, cache, encoders=wanted)
    assert not hub.weights_sent()
    if module == "sentencepiece":
        assert prebake.build(src, cache, encoders=wanted[0]).encoded == {"latents": 1}


def test_the_repository_of_a_files_configs_is_never_asked_for_weights(hub, saved, src, cache, tmp_path):
    fill(src, 1)
    file = checkpoints.write(tmp_path / "sd.safetensors", checkpoints.whole("sd", models.stable_diffusion()))
    with pytest.raises(NotFoundError, match=r"(?s)stable-diffusion-v1-5.*--model-config"):
        encoders.from_pipeline(file)
    hub.push("some/sd", files_of(saved / "sd"))
    prebake.build(src, cache, encoders=encoders.from_pipeline(file, config="some/sd"), size=32)
    other = checkpoints.write(tmp_path / "other.safetensors", checkpoints.ldm_vae(models.vae(1)))
    checked = cli("verify", cache, "--encode", 1, "--model", other, "--model", "some/sd")
    assert "do not give the same encoder" in checked.output
    assert hub.weights_sent() == []
