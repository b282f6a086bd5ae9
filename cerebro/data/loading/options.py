"""How workers read. None of this changes what a trial learns."""

import warnings
from dataclasses import dataclass
from typing import Literal

from cerebro.checks import check_integer, finite_number, one_of
from cerebro.errors import ConfigError


@dataclass(frozen=True)
class ReadOptions:
    """A backend's arguments about reading: the reader, its threads and its caches."""

    reader: Literal["arrow", "petastorm"] = "arrow"
    prefetch: int = 8
    num_data_readers: int = 10
    memory_cache_gb: float = 2
    disk_cache_size_gb: float = 10
    data_readers_pool_type: Literal["thread", "process"] = "thread"

    def check(self) -> None:
        one_of("reader", self.reader, ("arrow", "petastorm"))
        one_of("data_readers_pool_type", self.data_readers_pool_type, ("thread", "process"))
        check_integer("prefetch", self.prefetch, 0)
        check_integer("num_data_readers", self.num_data_readers)
        for name in ("memory_cache_gb", "disk_cache_size_gb"):
            size = getattr(self, name)
            if finite_number(name, size) < 0:
                raise ConfigError(f"{name} must be a size, or 0 for no cache; got {size!r}.")
        if self.reader == "petastorm":
            _require_petastorm()
        elif self.data_readers_pool_type == "process":
            warnings.warn(
                'data_readers_pool_type="process" is for reader="petastorm". Arrow decodes in '
                "threads, outside Python's lock.",
                stacklevel=1,
            )

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_cache_gb * 2**30)

    @property
    def disk_bytes(self) -> int:
        return int(self.disk_cache_size_gb * 2**30)


def _require_petastorm() -> None:
    try:
        import cerebro.data.loading.petastorm_reader  # noqa: F401
    except Exception as error:  # beside a later pyarrow it fails in several ways
        raise ConfigError(
            f'reader="petastorm" cannot import Petastorm ({error}). It needs an older pyarrow, so '
            "install Cerebro in a new environment, with its petastorm extra alone. The default "
            "reader opens Petastorm's datasets too."
        ) from error
