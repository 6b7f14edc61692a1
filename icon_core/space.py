"""The space of the features. It needs no PyTorch, since a model's header holds one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FeatureSpace:
    """What a learner knows of the features before it has seen any.

    Attributes:
        dimensions: The width of a feature.
        text_dimensions: The width of a class text's embedding, or 0 where there are none.
        text_aligned: Whether the cosine between a feature and a text means something, as with CLIP.
        inner_dimensions: How many of the last dimensions come from an inner block, after the backbone's own feature.
            Texts are aligned only with the dimensions before those.

    Example:
        >>> FeatureSpace(384).text_aligned
        False
    """

    dimensions: int
    text_dimensions: int = 0
    text_aligned: bool = False
    inner_dimensions: int = 0

    @property
    def own_dimensions(self) -> int:
        """The width of the backbone's own feature."""
        return self.dimensions - self.inner_dimensions
