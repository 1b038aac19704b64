"""The libraries that a model's files will need, which can be known before its weights are downloaded."""

import posixpath
from collections.abc import Collection, Mapping
from typing import Any

from prebake.encoders.models.hub import Repository
from prebake.errors import InputError, MissingExtraError, import_extra

# The families' pipelines that came after the lowest diffusers that pyproject.toml admits, and the release of each.
FIRST_DIFFUSERS = {
    "ErnieImagePipeline": "0.38",
    "AnimaModularPipeline": "0.39",
    "Ideogram4Pipeline": "0.39",
    "Krea2Pipeline": "0.39",
}


def check_pipeline_class(family: str, class_name: str) -> None:
    diffusers = import_extra("diffusers", "models")
    if hasattr(diffusers, class_name):
        return
    lack = f"diffusers {diffusers.__version__} has no {class_name}"
    if first := FIRST_DIFFUSERS.get(class_name):
        raise InputError(
            f'The family {family} needs diffusers {first} or later, and {lack}. Run: pip install "diffusers>={first}"'
        )
    raise InputError(f"{lack}. Upgrade it, or check the pipeline's name in the family {family}.")


def check_libraries(repository: Repository, subfolder: str, config: Mapping[str, Any]) -> None:
    """For the network that has this config, and for the tokenizers that go with it."""
    if "_class_name" in config or subfolder:
        import_extra("diffusers", "models")
    if "model_type" in config:
        import_extra("transformers", "models")
        folders = {subfolder}
        if subfolder.startswith("text_encoder"):
            folders |= {folder for folder in map(posixpath.dirname, repository.files) if "tokenizer" in folder}
        for folder in sorted(folders):
            check_sentencepiece(f"{repository.name}/{folder}".rstrip("/"), repository.names_in(folder))


def check_sentencepiece(tokenizer: object, names: Collection[str]) -> None:
    """Without these, transformers takes the file for tiktoken's and asks for that."""
    if "tokenizer.json" not in names and any(name.endswith(".model") for name in names):
        for module, package in (("sentencepiece", "sentencepiece"), ("google.protobuf", "protobuf")):
            try:
                import_extra(module, "models")
            except MissingExtraError as error:
                raise MissingExtraError(
                    f"{tokenizer} has a .model file and no tokenizer.json, so it needs {package}. "
                    'Run: pip install "prebake[models]"'
                ) from error
