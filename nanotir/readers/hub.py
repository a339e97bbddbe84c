"""Load one split of a data set from the Hugging Face Hub."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any


def read_hub(name: str, parts: list[str]) -> Iterable[Any]:
    """Return the rows of the data set `name`.

    `parts` are the words after the colons of id[:config][:split]. The name of a folder in the data
    set may stand in place of a config.
    """
    import datasets  # slow to import, and needed only here
    from huggingface_hub import snapshot_download

    datasets.disable_progress_bars()
    try:
        config = None
        folder = None
        # Offline, `datasets` does not find the files that `hf download` has fetched. This does.
        place = name if Path(name).is_dir() else snapshot_download(name, repo_type="dataset")
        if parts and parts[0] in datasets.get_dataset_config_names(place):
            config, *parts = parts
        elif parts and parts[0] not in _split_names(place):
            folder, *parts = parts
        splits = datasets.load_dataset(place, config, data_dir=folder)
    except Exception as error:  # the Hub client has an error type for each way to fail
        cause = " ".join(str(error).split())[:300]
        raise ValueError(
            f"cannot load the data set {name}, nor is it a path here. Check the name and the "
            f"network. To work offline, first run: hf download --repo-type dataset {name} ({cause})"
        ) from None

    chosen = parts or list(splits)
    if len(chosen) != 1 or chosen[0] not in splits:  # a guess might evaluate on training rows
        raise ValueError(f"{name} has the splits {list(splits)}. Name one: id[:config]:split.")
    return splits[chosen[0]]


def _split_names(name: str) -> list[str]:
    """Return the names of the splits that span the whole data set, or [] if that fails."""
    import datasets

    try:
        return datasets.get_dataset_split_names(name)
    except Exception:  # folders that differ in their columns have no joint split
        return []
