"""Input embeddings: the `Embeddings` container and its file format.

Stored pickles refer to `edgeinfer.embeddings.Embeddings`, so that import path is permanent.
"""

from edgeinfer.embeddings.container import NO_ID, Embeddings, is_float, to_array
from edgeinfer.embeddings.positions import Span, concatenate_embeddings, concatenate_spans

__all__ = ["NO_ID", "Embeddings", "Span", "concatenate_embeddings", "concatenate_spans", "is_float", "to_array"]
