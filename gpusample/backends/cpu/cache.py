"""Numba's disk cache, made harmless: what cannot be read back exactly is compiled again."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.core.serialize import dumps
from numba.core.sigutils import normalize_signature


class _Sealed(CompileResultCacheImpl):
    """Stores a hash with the machine code, since damaged code would end the process."""

    def reduce(self, result: CompileResult) -> tuple[bytes, bytes]:
        content = dumps(super().reduce(result))
        return hashlib.sha256(content).digest(), content

    def rebuild(self, context: object, payload: tuple[bytes, bytes]) -> CompileResult | None:
        digest, content = payload
        intact = hashlib.sha256(content).digest() == digest
        return super().rebuild(context, pickle.loads(content)) if intact else None


class _Cache(FunctionCache):
    """Unpickling a damaged file can raise any error, so all are caught."""

    _impl_class = _Sealed

    def load_overload(self, signature: object, context: object) -> CompileResult | None:
        with contextlib.suppress(Exception):
            found = super().load_overload(signature, context)
            # The index is written first. If the data then is not, it names another variant's.
            if found and tuple(found.signature.args) == tuple(normalize_signature(signature)[0]):
                return found
        return None

    def save_overload(self, signature: object, result: CompileResult) -> None:
        try:
            super().save_overload(signature, result)
        except Exception:
            with contextlib.suppress(Exception):
                self.flush()  # an index that cannot be read would never be replaced
                super().save_overload(signature, result)


def use_cache(dispatcher: Dispatcher, function: Callable[..., Any]) -> None:
    """What `cache=True` does, if there is a writable folder."""
    with contextlib.suppress(RuntimeError, OSError):
        dispatcher._cache = _Cache(function)  # type: ignore[attr-defined]
