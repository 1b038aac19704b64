"""The trainers that a cache can be exported to. They are apart from the exporters, so that --help needs no torch."""

MUSUBI = "musubi"
SD_SCRIPTS = "sd-scripts"
TRAINERS = (MUSUBI, SD_SCRIPTS)
