"""Every private or undocumented name of another library that prebake relies on has a test that fails when it goes.

Most are read with a default, so nothing else would tell. A new hook gets a test here, or a line in this list of
those whose tests are elsewhere:

    accelerate    GradientState._add_dataloader, _remove_dataloader; a loader's end_of_dataloader
                      loading/test_accelerate.py: test_accumulation_steps_where_a_prepared_dataloader_does
    diffusers     _class_name in config.json and model_index.json
                      encoders/test_families.py, in every build from a folder
    diffusers     layerwise casting sets `forward` on the layer itself
                      encoders/test_loaded_models.py: test_a_vae_with_layerwise_casting_gives_its_own_values
    fsspec        AbstractFileSystem._strip_protocol
                      remote/test_storage_contract.py: test_files_are_written_listed_read_and_deleted
    Lightning     its call of batch_sampler.sampler.set_epoch from a frame named on_advance_start, and its epoch_loop
                      loading/test_lightning.py: test_every_checkpoint_resumes_with_the_batches_of_the_whole_run
    Lightning     _FitLoop._combined_loader, CombinedLoader._mode
                      loading/test_lightning.py: test_the_shorter_of_two_loaders_never_repeats_an_epoch_and_resumes
    numpy         _core.multiarray._reconstruct and _core.numeric._frombuffer, as pickles name them
                      sources/test_cifar.py: test_pickles_that_python_3_wrote
    torch         _C._cuda_hasPrimaryContext
                      loading/test_cuda.py: test_torch_tells_whether_a_gpu_has_a_context
    torch         Module._apply
                      geometry/test_tensor_cache.py: test_inside_a_module
    torch         a compiled model's _orig_mod
                      encoders/test_loaded_models.py: test_a_wrapped_model_is_the_model_inside
    torchao       a weight's __tensor_flatten__
                      encoders/test_loaded_models.py: test_bitsandbytes_and_torchao_models_survive_builds
    transformers  models.auto.modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
                      encoders/test_values.py: test_masked_text_equals_the_padded_call_without_its_padding
"""

import inspect
import pickle
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from support import models, pipelines, versions
from support.files import ROOT

from prebake import encoders
from prebake.encoders.base import CPU, Environment
from prebake.encoders.models.identity import model_identity
from prebake.encoders.models.precision import has_native_bf16
from prebake.encoders.models.weights import borrowed, is_quantised
from prebake.encoders.pipelines.families import FAMILIES
from prebake.encoders.pipelines.prompting import bare_pipeline
from prebake.encoders.vaes import inspect_vae
from prebake.sources.pickles import load_dict


class TestTorch:
    @pytest.mark.parametrize("present", ["_is_avx512_bf16_supported", "_is_amx_tile_supported"])
    def test_cpu_tells_of_bf16_instructions(self, monkeypatch, present):
        assert isinstance(getattr(torch.cpu, present)(), bool)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
        monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
        assert not has_native_bf16(CPU)
        monkeypatch.setattr(torch.cpu, present, lambda: True)
        assert has_native_bf16(CPU)

    def test_buffers_and_non_persistent_buffers_set(self):
        module = torch.nn.Module()
        module.register_buffer("saved", saved := torch.ones(2))
        module.register_buffer("computed", torch.ones(2), persistent=False)
        with borrowed(module, CPU, torch.bfloat16):
            assert (module.saved.dtype, module.computed.dtype) == (torch.bfloat16, torch.float32)
        assert module.saved is saved

    @pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
    def test_packed_layers_are_defined_in_ao_nn_quantized(self):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4))
        assert not is_quantised(model)
        assert is_quantised(torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}))


class TestTransformers:
    def test_keep_in_fp32_modules(self):
        model = models.t5()
        layer = model.encoder.block[0].layer[1].DenseReluDense
        with borrowed(model, CPU, torch.float16):
            assert (layer.wi.weight.dtype, layer.wo.weight.dtype) == (torch.float16, torch.float32)

    def test_can_record_registry_holds_can_record_outputs_by_the_classes_str(self):
        """A worker fills it in so for the models that it unpickles."""
        model_class = type(models.vision("dinov2"))
        assert model_class._can_record_outputs
        assert transformers.modeling_utils._CAN_RECORD_REGISTRY[str(model_class)] == model_class._can_record_outputs

    def test_robertas_embeddings_have_a_padding_idx(self):
        config = transformers.RobertaConfig(**models.SMALL, vocab_size=64, max_position_embeddings=20, pad_token_id=1)
        text = encoders.Text(transformers.RobertaModel(config), models.word_tokenizer(512))
        assert text._prepare(Environment(CPU)).settings["max_length"] == 18


@pytest.mark.filterwarnings("ignore::FutureWarning")
class TestDiffusers:
    @pytest.mark.parametrize(
        ("family", "names"),
        [
            ("sdxl", {"tile_sample_min_size", "tile_overlap_factor"}),
            ("klein", {"tile_sample_min_size", "tile_overlap_factor"}),
            ("sana", {"tile_sample_min_height", "tile_sample_stride_height"}),
            ("qwen", {"tile_sample_min_height", "tile_sample_stride_height"}),
            ("wan", {"tile_sample_min_height", "tile_sample_stride_height"}),
            ("ltx", {"tile_sample_min_height", "tile_sample_min_num_frames", "use_framewise_encoding"}),
            ("hunyuan", {"tile_sample_min_height", "tile_sample_min_num_frames", "use_framewise_encoding"}),
            ("cogvideox", {"tile_sample_min_height", "tile_overlap_factor_height", "num_sample_frames_batch_size"}),
        ],
    )
    def test_a_vaes_use_tiling_and_the_attributes_that_cut_up_its_input(self, family, names):
        vae = pipelines.make(family).vae
        vae.enable_tiling()
        description = inspect_vae(vae)
        assert description["tiled"]
        assert names <= description["cutting"].keys()

    def test_the_attributes_that_hold_a_pipelines_template(self):
        versions.skip_without("Krea2Pipeline")
        wanted = [(family, name) for family in FAMILIES if family.text for name in family.text.attributes]
        absent = [(family.name, name) for family, name in wanted if not hasattr(bare_pipeline(family, {}), name)]
        assert absent == [("klein", "system_message")]  # it shares the rule of Flux2, which has one


class TestPeft:
    @pytest.mark.parametrize(
        "change",
        [
            lambda layer: layer.scale_layer(0.5),
            lambda layer: layer.enable_adapters(False),
            lambda layer: layer.set_adapter("other"),
        ],
        ids=["scaling", "disable_adapters", "active_adapters"],
    )
    def test_a_layer_with_lora_a_shows_its_strength_and_switches(self, change):
        adapted = peft.get_peft_model(models.t5(), peft.LoraConfig(r=2, target_modules=["q"]))
        adapted.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q"]))
        model = adapted.get_base_model()
        before = model_identity(model)
        change(model.encoder.block[0].layer[0].SelfAttention.q)
        assert model_identity(model) != before


class TestBitsandbytes:
    def test_support_avx512bf16_for_cpu(self):
        """From its source, since the switch shows only on some CPUs."""
        source = ROOT / ".venv/quantisers/bitsandbytes/nn/modules.py"
        if not source.is_file():
            pytest.skip("needs the quantisers that make installs")
        assert "self.support_avx512bf16_for_cpu = " in source.read_text()


class TestNumpy:
    def test_a_pickled_number_names_core_multiarray_scalar(self):
        assert load_dict(pickle.dumps({"labels": [np.int64(7)]})) == {"labels": [7]}


class TestRay:
    """From its source: with one of these gone, running the code would reach beyond this machine."""

    @pytest.fixture
    def ray(self):
        import ray

        return ray

    def test_enable_ray_cluster_decides_on_loopback(self, ray):
        constants = ray._private.ray_constants
        assert isinstance(constants.ENABLE_RAY_CLUSTER, bool)
        assert constants.ENABLE_RAY_CLUSTERS_ENV_VAR == "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
        assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(ray.util.get_node_ip_address)

    def test_ray_bootstrap_config_stands_in_for_asking_the_clouds(self, ray):
        source = Path(ray.__file__).parent / "dashboard/modules/usage_stats/usage_stats_head.py"
        assert '"~/ray_bootstrap_config.yaml"' in source.read_text()
