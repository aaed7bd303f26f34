"""Reading environment variables, with errors that name them."""

from collections.abc import Mapping

from rankwise.errors import ConfigurationError


def optional_int(env: Mapping[str, str], name: str, *, minimum: int = 0, maximum: int = 2**31 - 1) -> int | None:
    text = env.get(name, "").strip()
    if not text:
        return None
    if not (text.isascii() and text.isdecimal() and len(text) < 20 and minimum <= int(text) <= maximum):
        raise ConfigurationError(
            f"{name}={env[name]!r} is not a whole number from {minimum} to {maximum}. Correct it, or unset it."
        )
    return int(text)


def required_int(env: Mapping[str, str], name: str, *, because: str, minimum: int = 0) -> int:
    value = optional_int(env, name, minimum=minimum)
    if value is None:
        raise ConfigurationError(f"{name} is not set, but {because}. Set it for every process.")
    return value


def required_text(env: Mapping[str, str], name: str, *, because: str) -> str:
    if not env.get(name, "").strip():
        raise ConfigurationError(f"{name} is not set, but {because}. Pass it on to every process.")
    return env[name]
