"""The Keras settings that a script makes before its search, carried to the workers."""

import sys
from dataclasses import dataclass, field
from typing import Any

from cerebro.usercode.modules import is_own_name
from cerebro.usercode.surroundings import Setting


@dataclass(frozen=True)
class Session:
    """Keras's global settings of types, image layout and epsilon."""

    floatx: str = "float32"
    policy: str = "float32"
    image_format: str = "channels_last"
    epsilon: float = 1e-7

    @classmethod
    def current(cls) -> "Session":
        keras = sys.modules.get("keras")
        if keras is None:
            return cls()
        config = keras.config
        policy = config.dtype_policy().name
        return cls(config.floatx(), policy, config.image_data_format(), config.epsilon())

    def apply(self) -> None:
        import keras

        keras.config.set_floatx(self.floatx)
        keras.config.set_dtype_policy(self.policy)
        keras.config.set_image_data_format(self.image_format)
        keras.config.set_epsilon(self.epsilon)


def global_settings() -> dict[str, Setting]:
    """Keras's process-wide settings, of which each trial has its own."""
    from keras import config

    def allow_flash_attention(allowed: bool) -> None:
        if allowed:
            config.enable_flash_attention()
        else:
            config.disable_flash_attention()

    return {
        "floatx": Setting(config.floatx, config.set_floatx),
        "policy": Setting(config.dtype_policy, config.set_dtype_policy),
        "image_format": Setting(config.image_data_format, config.set_image_data_format),
        "epsilon": Setting(config.epsilon, config.set_epsilon),
        "flash_attention": Setting(
            lambda: config.is_flash_attention_enabled() is not False, allow_flash_attention
        ),
    }


@dataclass(frozen=True)
class Registry:
    """The user's registered classes and functions, which pickling by value would unregister."""

    objects: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def current(cls) -> "Registry":
        keras = sys.modules.get("keras")
        registered = keras.saving.get_custom_objects().items() if keras else ()
        return cls({name: obj for name, obj in registered if is_own_name(obj.__module__)})

    def apply(self) -> None:
        import keras

        for name, obj in self.objects.items():
            package, separator, short_name = name.partition(">")
            if separator:
                keras.saving.register_keras_serializable(package, short_name)(obj)
            else:
                keras.saving.get_custom_objects()[name] = obj
