"""The typed configuration of a run. Importing it loads neither torch nor Monarch."""

from forge.config.keys import NOT_NEGATIVE, POSITIVE, REQUIRED, key
from forge.config.schema import BatchShape, Config, FrozenModel, OfflineConfig, ServiceConfig, ServicesConfig

__all__ = [
    "NOT_NEGATIVE",
    "POSITIVE",
    "REQUIRED",
    "BatchShape",
    "Config",
    "FrozenModel",
    "OfflineConfig",
    "ServiceConfig",
    "ServicesConfig",
    "key",
]
