"""Dropping class labels to a null class, for classifier-free guidance."""

from collections.abc import Sequence
from dataclasses import dataclass

from prebake.errors import InputError, fraction
from prebake.store.format.schema import Content
from prebake.store.tensor import Array
from prebake.transforms.base import Batch


@dataclass(frozen=True)
class LabelDropout:
    chance: float
    null_class: int

    def apply(self, batch: Batch, uniform: Array) -> None:
        """Takes a number for each row. One that has no label (-1) is unconditional already, so it gets the null too."""
        labels = batch["label"].numpy()
        labels[(uniform < self.chance) | (labels < 0)] = self.null_class


def label_dropout_of(chance: float, content: Content, names: Sequence[str]) -> LabelDropout | None:
    chance = fraction("label_dropout", chance)
    if not chance:
        return None
    if not content.classes:
        remedy = "Build it from a source that has labels, such as a folder for each class."
        if "label" in [*content.metadata, *(column.name for column in content.columns)]:
            remedy = "To drop its own `label` to the class N, pass caption_dropout with dropout_values={'label': N}."
        raise InputError(f"label_dropout needs cache.classes to number the null class, and there are none. {remedy}")
    if "label" not in names:
        raise InputError("label_dropout has no label to drop. Add 'label' to columns.")
    return LabelDropout(chance, len(content.classes))
