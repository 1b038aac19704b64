"""Where items come from: a class for each layout of a data set."""

from prebake.sources.cifar import Cifar
from prebake.sources.coco import Coco
from prebake.sources.dataset import Dataset
from prebake.sources.folder.source import Folder
from prebake.sources.parquet import Parquet
from prebake.sources.tensors import Tensors
from prebake.sources.trainers.dataset_toml import DatasetToml
from prebake.sources.webdataset import WebDataset

__all__ = ["Cifar", "Coco", "Dataset", "DatasetToml", "Folder", "Parquet", "Tensors", "WebDataset"]
