"""Images and remote stores, as the API names them."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from ._policy import PathLike
from ._wire import Json, os_text


@dataclass(frozen=True)
class Image:
    source: PathLike = ""
    """An OCI layout, a `docker save` archive, a root folder, a folder with a Dockerfile, or a registry's image."""
    _: KW_ONLY
    user: str | int | None = None
    """`USER[:GROUP]`, in place of the image's own."""
    workdir: PathLike | None = None
    compose: Sequence[PathLike] = ()
    """Files whose services run in the branch. The source, if there is one, is the main service's image."""
    service: str | None = None
    """The one that the branch's commands run in. By default `main`."""


ImageLike = Image | PathLike


def image_request(image: ImageLike | None) -> Json | None:
    if image is None:
        return None
    image = image if isinstance(image, Image) else Image(image)
    if isinstance(image.compose, str):
        raise TypeError(f"compose takes a list, such as [{image.compose!r}]")
    files = [os_text(file) for file in image.compose]
    return {
        "compose": {"files": files, "service": image.service, "is_idle": bool(image.source)} if files else None,
        "source": image.source if isinstance(image.source, str) else os.path.abspath(image.source),
        "from": os_text(os.getcwd()),
        "user": None if image.user is None else str(image.user),
        "workdir": image.workdir and os_text(image.workdir),
    }


def remote_request(remote: PathLike) -> Json:
    url = os.fspath(remote).removeprefix("file://")
    settings = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    return {
        "url": url if "://" in url or url.startswith("s3:") or not url else os.path.realpath(url),
        "settings": settings,
    }
