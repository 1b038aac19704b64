"""Every option of a build. One entry here makes its flag, its help, its config key and its argument."""

from dataclasses import replace

from prebake.cli.declare import Option, Target
from prebake.cli.values import (
    as_list,
    at_least,
    names_or_none,
    parse_frames,
    parse_layers,
    parse_names,
    parse_reference_size,
    parse_size,
    parse_sizes,
    parse_val,
    path_or_none,
    paths_or_none,
)

# Other commands take these too, with help of their own.
CACHE = Option("cache", str, "A folder or URL that is new, empty or a cache.", path="always", positional=True)
VAE = Option("vae", str, "Store this VAE's latents.", "M", path="if found")
FEATURES = Option("features", str, "Store this vision model's patch tokens.", "M", path="if found")
SIZE = Option(
    "size",
    str,
    "Scale and crop to this. Default: the model's own size.",
    "N|WxH",
    parse=parse_size,
    config_type=int | str | list,
)
VAL = Option(
    "val",
    str,
    "Hold out this fraction, or number, of rows.",
    "N",
    to=Target.RECIPE,
    parse=parse_val,
    config_type=int | float,
)
SEED = Option("seed", int, "Decides the split and the crops. Default: 0.", "N", to=Target.RECIPE)
PRECISION = Option("precision", str, "The arithmetic: fp32, bf16, fp16 or auto (default).", "P", to=Target.MODELS)
DEVICE = Option("device", str, "cpu, cuda:1, cuda:0,cuda:1 or all. Default: the best one.", "D", to=Target.BUILD)
DRY_RUN = Option("dry_run", bool, "Show the plan, and write nothing.", to=Target.BUILD)
JSON = Option("json", bool, "Print the result as JSON.")
CONFIG = Option("config", str, "Read settings from a TOML file. Flags win.", "FILE")

_PLACES = (
    Option(
        "source",
        str,
        "A folder, tars, Parquet files or a dataset TOML; local or a URL.",
        path="always",
        positional=True,
    ),
    CACHE,
)

_ENCODERS = (
    Option("model", str, "A diffusion pipeline or checkpoint: store its latents and text.", "M", path="if found"),
    Option("family", str, "Of separate files: sdxl, flux, qwen-image, z-image, wan, ...", "NAME"),
    VAE,
    Option(
        "text",
        list[str],
        "Store this text encoder's embeddings. Repeat it for a family's files.",
        "M",
        parse=as_list,
        config_type=str | list[str],
        path="if found",
    ),
    Option("no_text", bool, "Leave out the text of --model."),
    Option("model_config", str, "Configs and tokenizers for files. Default: the family's.", "M", path="if found"),
    Option("revision", str, "The model's branch, tag or commit on the hub.", "R", to=Target.HUB),
    Option("variant", str, "Which of its weights, such as fp16.", "V", to=Target.HUB),
    FEATURES,
    Option(
        "features_size",
        str,
        "What the vision model sees. Default: by the model.",
        "N|WxH",
        parse=parse_size,
        config_type=int | str | list,
    ),
    Option(
        "features_layers",
        str,
        "Its hidden states to store. Default: -1, its output.",
        "N,...",
        parse=parse_layers,
        config_type=int | str | list,
    ),
    Option("features_pooled", bool, "Store only its pooled vector."),
    Option("pixels", bool, "Store the cropped pixels."),
)

_PICTURES = (
    replace(
        SIZE,
        help="Scale and crop to this; N,N,... for several. Default: the model's.",
        parse=parse_sizes,
    ),
    Option("buckets", bool, "Keep aspect ratios, at the area of --size."),
    Option("no_upscale", bool, "Let small pictures have small buckets."),
    Option(
        "frames",
        str,
        "Frames in a clip, or several counts. Default: the model's.",
        "N,...",
        to=Target.CLIPS,
        parse=parse_frames,
        config_type=int | str | list,
    ),
    Option(
        "fps", float, "Sample videos at this rate. Default: their own.", "X", to=Target.CLIPS, config_type=int | float
    ),
    Option("take", str, "Which clips: head (default), middle or chunks.", "PART", to=Target.CLIPS),
    Option("flip", bool, "Also encode mirror images.", to=Target.RECIPE),
    Option("crops", int, "Encode this many random crops, not the centre.", "N", to=Target.RECIPE),
    Option("background", str, "Behind transparent pixels. Default: white.", "COLOUR", to=Target.RECIPE),
)

_DATA_SET = (
    Option("layout", str, "folder, coco, webdataset, parquet, cifar or toml. Default: detect.", "L", to=Target.SOURCE),
    Option(
        "captions",
        str,
        "A folder of caption files; a table, JSON or text file; none.",
        "PATH",
        to=Target.SOURCE,
        parse=path_or_none,
        path="always",
    ),
    Option(
        "caption_fixes",
        list[str],
        "A table that replaces the captions of the pictures that it names. It may be repeated.",
        "TABLE",
        to=Target.RECIPE,
        parse=as_list,
        config_type=str | list[str],
        path="always",
    ),
    Option("caption_column", str, "A table's column of captions.", "NAME", to=Target.SOURCE),
    Option("image_column", str, "A Parquet file's column of pictures.", "NAME", to=Target.SOURCE),
    Option("caption_extension", str, "Of caption files. Default: .txt and .caption.", "EXT", to=Target.SOURCE),
    Option("line_order", str, "For one line a picture: natural (default) or string.", "ORDER", to=Target.SOURCE),
    Option("lines", str, "A caption file's lines: alternatives (default), first or whole.", "RULE", to=Target.SOURCE),
    Option("default_caption", str, "For pictures that have none.", "TEXT", to=Target.SOURCE),
    Option(
        "max_length",
        int,
        "Truncate captions to this many tokens. CLIP takes 150 or 225 too.",
        "N",
        to=Target.TEXT,
        parse=at_least(2, "max_length"),
    ),
    Option(
        "masks",
        str,
        "A folder of masks to store; alpha; none.",
        "PATH",
        to=Target.SOURCE,
        parse=path_or_none,
        path="always",
    ),
    Option("mask_values", str, "What masks hold: labels or weights. Default: a guess for each file.", "KIND"),
    Option(
        "mask_background",
        str,
        "The labels that cover nothing: numbers or colours. Default: 0.",
        "N,...",
        parse=parse_names,
        config_type=int | str | list,
    ),
    Option(
        "control",
        str,
        "A folder of control pictures to encode likewise; none.",
        "PATH",
        to=Target.SOURCE,
        parse=path_or_none,
        path="always",
    ),
    Option(
        "references",
        list[str],
        "A folder of an edit model's input pictures. It may be repeated.",
        "PATH",
        to=Target.SOURCE,
        parse=paths_or_none,
        config_type=str | list[str],
        path="always",
    ),
    Option(
        "reference_column",
        list[str],
        "A table's column of them. It may be repeated.",
        "NAME",
        to=Target.SOURCE,
        argument="reference_columns",
        parse=names_or_none,
        config_type=str | list[str],
    ),
    Option(
        "reference_size",
        str,
        "Their size: target, own or a side. Default: the model's rule.",
        "RULE",
        to=Target.RECIPE,
        parse=parse_reference_size,
        config_type=int | str,
    ),
    Option("as_trainer", bool, "Follow a dataset TOML's resolutions, tag rules and controls.", to=Target.SOURCE),
    Option("instances", str, "COCO instances, to store as masks.", "FILE", to=Target.SOURCE, path="always"),
    Option(
        "categories",
        str,
        "Keep only these instances.",
        "A,B",
        to=Target.SOURCE,
        parse=parse_names,
        config_type=str | list,
    ),
    Option("classes", bool, "Label pictures by their folder.", to=Target.SOURCE),
    Option("no_classes", bool, "Never label them by folder.", to=Target.SOURCE, sets=("classes", False)),
    Option("repeats", bool, "Read 10_name folders as repeats and captions.", to=Target.SOURCE),
    Option(
        "no_splits", bool, "Train on all, whatever is called val or test.", to=Target.SOURCE, sets=("splits", False)
    ),
    Option(
        "exclude",
        list[str],
        "Leave out this picture, folder or pattern. It may be repeated.",
        "GLOB",
        parse=as_list,
        config_type=str | list[str],
    ),
    Option(
        "exclude_from",
        list[str],
        "A file of those, one a line, as the report saves.",
        "FILE",
        parse=as_list,
        config_type=str | list[str],
        path="always",
    ),
    Option("allow_outside", bool, "Let tables name files outside SOURCE.", to=Target.SOURCE),
    VAL,
    SEED,
)

_CAPTIONS = (
    Option(
        "caption_prefix",
        str,
        "Put this, such as a trigger word, before each.",
        "TEXT",
        to=Target.CAPTIONS,
        argument="prefix",
    ),
    Option("caption_suffix", str, "Put this after each.", "TEXT", to=Target.CAPTIONS, argument="suffix"),
    Option(
        "caption_variants",
        int,
        "Make this many of each caption, by the next four.",
        "N",
        to=Target.CAPTIONS,
        argument="variants",
    ),
    Option("shuffle_tags", bool, "Shuffle what commas separate.", to=Target.CAPTIONS, argument="shuffle"),
    Option("keep_tags", int, "Leave this many leading tags as they are.", "N", to=Target.CAPTIONS, argument="keep"),
    Option(
        "tag_dropout", float, "Drop each other tag with this chance.", "X", to=Target.CAPTIONS, config_type=int | float
    ),
    Option("wildcards", bool, "Choose one of each {a|b}.", to=Target.CAPTIONS),
    Option("keep_trigger", bool, "Let caption dropout leave the prefix, kept tags and suffix.", to=Target.CAPTIONS),
    Option("prompts", str, "Also encode these validation prompts, one a line.", "FILE", path="always"),
)

_MODELS = (
    PRECISION,
    Option("dtype", str, "The storage: fp32, bf16 or fp16. Default: 16 bits.", "P", to=Target.MODELS),
    Option("codec", str, "int8 stores text and features in 8 bits. Default: raw.", "C", to=Target.CODEC),
    Option("tiling", bool, "Run the VAE in tiles, to save memory.", to=Target.VAE),
    Option("slicing", bool, "Run the VAE on one row at a time.", to=Target.VAE),
    Option("offload", bool, "Move text encoders a layer at a time. Default: if need be.", to=Target.FITTING),
    Option("no_offload", bool, "Never offload them.", to=Target.FITTING, sets=("offload", False)),
    Option("quantize", str, "Run text encoders in int8 or nf4.", "Q", to=Target.FITTING),
    Option("text_device", str, "Where text encoders run. Default: --device.", "D"),
    Option("text_precision", str, "Their arithmetic. Default: --precision.", "P"),
)

_RUNNING = (
    DEVICE,
    Option("executor", str, "local (default) or ray.", "E", to=Target.BUILD),
    Option(
        "workers",
        int,
        "Processes or Ray actors. Default: one a device.",
        "N",
        to=Target.BUILD,
        parse=at_least(1, "workers"),
    ),
    Option("rank", int, "This builder's number. Default: torchrun's or Slurm's.", "N", to=Target.BUILD),
    Option("world_size", int, "How many builders share the work.", "N", to=Target.BUILD),
    Option("no_wait", bool, "Leave when this builder's share is done.", to=Target.BUILD, sets=("wait", False)),
    Option("batch_size", int, "Default: chosen for each encoder.", "N", to=Target.RECIPE),
    DRY_RUN,
    Option("rehash", bool, "Read every file again, and retry rejected ones.", to=Target.RECIPE),
    Option("strict", bool, "Fail if any item is rejected.", to=Target.RECIPE, sets=("max_rejected", 0)),
    Option(
        "max_rejected",
        float,
        "Fail above this share of rejects. Default: 0.25.",
        "X",
        to=Target.RECIPE,
        config_type=int | float,
    ),
)

BUILD_OPTIONS = (*_PLACES, CONFIG, *_ENCODERS, *_PICTURES, *_DATA_SET, *_CAPTIONS, *_MODELS, *_RUNNING, JSON)
# The others are about one run of the command, and not about the cache.
CONFIG_KEYS = tuple(option for option in BUILD_OPTIONS if option not in (CONFIG, DRY_RUN, JSON))
