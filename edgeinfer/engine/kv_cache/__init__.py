"""Paged KV cache bookkeeping with prefix caching. The executor stores the blocks; this package assigns them."""

from edgeinfer.engine.kv_cache.manager import KVCacheManager
from edgeinfer.engine.kv_cache.state import CacheState

__all__ = ["CacheState", "KVCacheManager"]
