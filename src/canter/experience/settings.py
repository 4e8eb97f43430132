"""The `replay` section."""

from canter.core.settings import Count, Section, setting


class ReplaySettings(Section):
    size: Count = setting(
        1_000_000, "Rows kept: one for each step, and one more for each episode.",
        fixed=True, ge=2, lt=2**31,
    )  # fmt: skip
    n_step: Count = setting(1, "Rewards summed before a target bootstraps.", ge=1, le=100)
