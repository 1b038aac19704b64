"""Loading a tokenizer, mending one that transformers has built wrongly, and describing it."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

from prebake.encoders.models.finding import Location, as_location
from prebake.encoders.models.identity import tokenizer_digest
from prebake.encoders.models.loading import Description, Load, Model, quiet
from prebake.encoders.models.requirements import check_sentencepiece
from prebake.errors import InputError, NotFoundError

UNLIMITED = 100_000  # tokenizers say "no limit" with a huge number
_SENTENCEPIECE_SPACE = "\u2581"
_BYTE_LEVEL_SPACE = "\u0120"


def check_vocabulary(folder: Path) -> None:
    """Without one, transformers makes up a tokenizer to which every word is unknown."""
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "tekken.json", "vocab.*", "*.model")):
        raise InputError(f"{folder} holds no tokenizer. Save one there, or pass tokenizer=.")
    check_sentencepiece(folder, [file.name for file in folder.iterdir()])


def load_tokenizer(folder: Path, variant: str | None) -> Any:
    check_vocabulary(folder)
    with quiet("transformers") as transformers:
        return transformers.AutoTokenizer.from_pretrained(str(folder), trust_remote_code=False)


def tokenizer_model(given: Any, load: Load = load_tokenizer, kind: object = None) -> Model:
    if as_location(given):
        return Model(given, lambda folder, variant: _mended(load(folder, variant)), has_weights=False, kind=kind)
    return Model(_mended(given), load, has_weights=False)


def inspect_tokenizer(given: Any) -> Description:
    tokenizer = tokenizer_of(given)
    if not hasattr(tokenizer, "model_max_length"):
        raise InputError(f"tokenizer must be a name, a folder or a transformers tokenizer, not {tokenizer!r:.60}.")
    digest = tokenizer_digest(tokenizer, getattr(given, "chat_template", None))
    return {"digest": digest, "limit": min(int(tokenizer.model_max_length), UNLIMITED)}


def tokenizer_of(given: Any) -> Any:
    """`given`, or its tokenizer if it is a processor."""
    if hasattr(given, "model_max_length"):
        return given
    return getattr(given, "tokenizer", given)


def _mended(given: Any) -> Any:
    """`given`, or a copy that follows its tokenizer.json.

    HunyuanVideo and FLUX.2 label a byte-level tokenizer as Llama's, whose class in transformers 5 brings its own rules.
    """
    faulty = tokenizer_of(given)
    if not _loses_spaces(faulty):
        return given
    sound = _from_its_file(faulty)
    for name in ("padding_side", "truncation_side", "model_max_length", "chat_template", "pad_token"):
        setattr(sound, name, getattr(faulty, name))
    if given is faulty:
        return sound
    processor = copy.copy(given)
    processor.tokenizer = sound
    return processor


def _loses_spaces(tokenizer: Any) -> bool:
    """Whether it writes a space as sentencepiece does, for a vocabulary that has only the byte-level sign."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or backend.pre_tokenizer is None:
        return False
    if not any(_SENTENCEPIECE_SPACE in piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str("a b")):
        return False
    return backend.token_to_id(_SENTENCEPIECE_SPACE) is None and backend.token_to_id(_BYTE_LEVEL_SPACE) is not None


def _words(tokenizer: Any) -> dict[str, int]:
    """Without those that Llama's class adds of its own accord."""
    return {word: id for word, id in tokenizer.get_vocab().items() if word not in ("<unk>", "<s>", "</s>")}


def _read_as_it_is(location: Location) -> Any:
    """The tokenizer.json there, with no class's rules added, or None."""
    with suppress(NotFoundError), quiet("transformers") as transformers:
        folder = location.settings()
        if (folder / "tokenizer.json").is_file():
            return transformers.PreTrainedTokenizerFast.from_pretrained(str(folder))
    return None


def _from_its_file(faulty: Any) -> Any:
    if faulty.name_or_path:
        # A tokenizer remembers its repository, but not the pipeline's subfolder.
        for subfolder in ("", "tokenizer"):
            sound = _read_as_it_is(Location(faulty.name_or_path, subfolder))
            if sound is not None and not _loses_spaces(sound) and _words(sound) == _words(faulty):
                return sound
    raise InputError(
        f"{faulty.name_or_path or 'The tokenizer'}: as a {type(faulty).__name__}, this byte-level tokenizer drops "
        "every space, and no sound tokenizer.json of it was found. Load the published one with "
        "transformers.PreTrainedTokenizerFast.from_pretrained, and pass or save that."
    )
