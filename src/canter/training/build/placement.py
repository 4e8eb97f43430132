"""Which devices a run uses, and whether its sizes fit them."""

import jax

from canter.config.settings import Settings, each_setting
from canter.core.errors import SettingError, UsageError, setting_hint
from canter.core.ranks import rank_count
from canter.core.system.runtime import find_devices
from canter.distributed.shards import Shards
from canter.maths.optimiser import size_of
from canter.native import convolution
from canter.native.library import why_no_kernels
from canter.networks.policy import Policy

_MOST_WEIGHTS_ON_CPU = 200_000
"""With fewer weights, acting on the CPU is quicker than sending observations to an accelerator."""


def devices_of(settings: Settings) -> list[jax.Device]:
    """Return the devices that the `device` setting names."""
    try:
        return find_devices(settings.device)
    except UsageError as error:
        raise SettingError("device", str(error)) from None


def shards_for(settings: Settings, *, splits_lanes: bool = True) -> Shards:
    """Return the run's devices as `Shards`, having checked that every batch divides over them.

    With `splits_lanes`, each device gets its own environments, so `env.count` must divide too.
    """
    shards = Shards.on(devices_of(settings))
    if splits_lanes:
        check_divides("env.count", settings.env.count, shards.count)
    for key, _, size in each_setting(settings):
        if key.endswith(".batch") and isinstance(size, int):
            check_divides(key, size, shards.count)
    return shards


def check_divides(key: str, total: int, devices: int) -> None:
    """Raise a `SettingError` for `key` unless its value, `total`, divides over the devices."""
    if total % devices:
        alone = f", or use one with {setting_hint('device', 'auto:0')}" * (rank_count() == 1)
        raise SettingError(
            key,
            f"{total} is the total, and does not divide over {devices} devices. "
            f"Make it {total + -total % devices}{alone}.",
        )


def acting_device(settings: Settings, policy: Policy, shards: Shards) -> jax.Device | None:
    """Return the CPU if the policy acts there while an accelerator learns, and otherwise None.

    The choice follows a fixed rule and is never timed, because devices round differently and a
    resume must be exact.
    """
    is_small = size_of(policy.weights) < _MOST_WEIGHTS_ON_CPU
    is_small &= all(each.form != "image" for each in policy.preprocessor.plan)
    on_cpu = is_small if settings.act_on_cpu is None else settings.act_on_cpu
    is_elsewhere = on_cpu and shards.device.platform != "cpu"
    return jax.local_devices(backend="cpu")[0] if is_elsewhere else None


def describe_devices(shards: Shards, actor: jax.Device | None) -> str:
    """Say in a phrase where the run learns, and where it acts if that is elsewhere."""
    device = shards.device
    kind = "CPU" if device.platform == "cpu" else device.device_kind
    where = f"the {kind}" if shards.count == 1 else f"{shards.count} {kind} devices"
    processes = f" in {rank_count()} processes" * (rank_count() > 1)
    reason = why_no_kernels() if (actor or device).platform == "cpu" else None
    if not reason and jax.default_backend() == "cpu" and not convolution.is_available():
        reason = "the convolution was built for another version of JAX (reinstall Canter)"
    slower = f"; slower without the native kernels, as {reason}" if reason else ""
    return f"learning on {where}{processes}" + ", acting on the CPU" * bool(actor) + slower
