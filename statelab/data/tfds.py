"""tensorflow-datasets, without TensorFlow: read a text dataset, and write any arrays as one."""

import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

Examples = Callable[[], Iterator[dict[str, np.ndarray]]]


def _library() -> Any:
    try:
        tfds = importlib.import_module("tensorflow_datasets")
    except ModuleNotFoundError as error:
        raise ValueError('this needs the tfds extra: pip install ".[tfds]" in a clone') from error
    visibility = tfds.core.visibility  # the community index lives in cloud storage
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    return tfds


def _prepare(builder: Any) -> None:
    offline = _library().download.DownloadConfig(try_download_gcs=False)
    builder.download_and_prepare(download_config=offline)


@functools.cache
def open_text(dataset: str, field: str) -> dict[str, Any]:
    """Each split as a sequence of examples, read on demand.

    `dataset` is a prepared one's folder, on disk or in a bucket, or else a name to download.
    """
    tfds, folder = _library(), epath.Path(dataset).expanduser()
    try:
        if "://" in dataset or folder.is_dir() or dataset.startswith(("/", ".", "~")):
            builder = tfds.builder_from_directory(folder)
        else:
            builder = tfds.builder(dataset, try_gcs=False, file_format="array_record")
            _prepare(builder)
        splits = builder.as_data_source()
    except Exception as error:  # each dataset's own code downloads it, and fails in its own way
        reason = (str(error) or type(error).__name__).splitlines()[0][:200]
        raise ValueError(f"cannot open the TFDS dataset {dataset}: {reason}") from error
    texts = [k for k, kind in builder.info.features.items() if isinstance(kind, tfds.features.Text)]
    if field not in texts:
        raise ValueError(f"{dataset} has no text field {field!r}; it has {texts or 'none'}")
    return dict(splits)


def write(
    root: Path, name: str, like: Mapping[str, Any], splits: Mapping[str, Examples], about: dict
) -> Path:
    """Write a dataset whose fields have the shapes and dtypes of `like`. Returns its folder."""
    tfds = _library()
    fields = {k: tfds.features.Tensor(shape=x.shape, dtype=x.dtype.type) for k, x in like.items()}

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg, name-defined]
        VERSION = tfds.core.Version("1.0.0")

        def _info(self) -> Any:
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(fields),
                metadata=tfds.core.MetadataDict(about),
                disable_shuffling=True,
            )

        def _split_generators(self, _: Any) -> dict[str, Any]:
            return {split: self._generate_examples(make) for split, make in splits.items()}

        def _generate_examples(self, make: Examples) -> Any:
            return enumerate(make())

    Builder.name = name
    builder = Builder(data_dir=root, file_format="array_record")
    _prepare(builder)
    return Path(builder.data_dir)
