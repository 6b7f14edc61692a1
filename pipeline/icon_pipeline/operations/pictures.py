"""Small pictures of a cache's images, for pages."""

import io

from icon_pipeline.datasets.images import UnreadableImage, content_key, flatten, read_image


def thumbnail(path: str, key: int, side: int) -> bytes | None:
    """The whole image as a JPEG, no longer than `side`. None if the file is gone, or is no longer that image."""
    if content_key(path) != key:
        return None
    try:
        image = flatten(read_image(path, reduced_for=side))
    except UnreadableImage:
        return None
    image.thumbnail((side, side))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=75)
    return jpeg.getvalue()
