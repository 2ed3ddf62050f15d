"""Files of a model on the Hugging Face hub or in a folder."""

from contextlib import suppress
from pathlib import Path

from patchnet.progress import log

LARGE = 10**8  # bytes


def hub_file(name: str, file: str) -> Path:
    """A file of a `local-dir:` or `hf-hub:` model."""
    source, _, place = name.partition(":")
    if source == "local-dir":
        return Path(place).expanduser() / file
    from huggingface_hub import hf_hub_download

    repository, _, revision = place.partition("@")
    return Path(hf_hub_download(repository, file, revision=revision or None))


def announce_download(name: str, file: str) -> None:
    """Say how large a file is, if it is large and still to be downloaded."""
    import huggingface_hub as hub

    source, _, repository = name.partition(":")
    with suppress(Exception):  # the download itself reports what is wrong
        if source == "hf-hub" and hub.try_to_load_from_cache(repository, file) is None:
            size = hub.get_hf_file_metadata(hub.hf_hub_url(repository, file)).size or 0
            if size >= LARGE:
                log.warning(
                    "Downloading %s, %.1f GB, once. It is kept in %s.", repository, size / 1e9, hub.constants.HF_HOME
                )
