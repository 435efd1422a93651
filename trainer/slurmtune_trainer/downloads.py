"""Files from the Hub's cache, checked against the Hub's listing. Its client takes any file that exists as whole."""

import logging
from functools import partial
from pathlib import Path

from huggingface_hub import HfFileSystem, get_cached_repo_tree, hf_hub_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from slurmtune_trainer.hub import call_hub, download_model

log = logging.getLogger(__name__)


def model_snapshot(source: str, revision: str | None, patterns: list[str]) -> Path:
    folder = download_model(source, revision, patterns)
    try:
        listed = get_cached_repo_tree(source, revision=folder.name)
    except CachedRepoTreeNotFoundError:  # offline, in a cache that another tool filled
        return folder
    for file in listed:
        if (path := folder / file.path).exists() and path.stat().st_size != file.size:
            log.warning("Downloading %s again, since it is damaged", path)
            again = partial(hf_hub_download, source, file.path, revision=folder.name, force_download=True)
            call_hub("Model", source, again)
    return folder


def dataset_file(source: str, url: str) -> Path:
    """`url` is one of `datasets`, which starts with hf://. A file that was cut at a line's end would read well."""
    from datasets import DownloadConfig, DownloadManager, config

    def download() -> Path:
        path = Path(DownloadManager().download(url))
        if path.stat().st_size != HfFileSystem(endpoint=config.HF_ENDPOINT).size(url):
            log.warning("Downloading %s again, since it is damaged", path)
            DownloadManager(download_config=DownloadConfig(force_download=True)).download(url)
        return path

    return call_hub("Dataset", source, download)
