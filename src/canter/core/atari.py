"""The `env.atari` section of the settings, which an agent file also holds."""

from canter.core.settings import Count, Section, setting


class AtariSettings(Section):
    """How an Atari game is preprocessed. The defaults are those of Mnih et al. (2015).

    The field names are keys in `config.yaml` and in agent files, so they must not change.
    """

    size: Count = setting(84, "Screens are resized to this height and width.", fixed=True, ge=20)
    grey: bool = setting(True, "Screens lose their colours.", fixed=True)
    frame_skip: Count = setting(
        4, "Frames for which each action is held. The agent sees the maximum of the last two.",
        fixed=True, ge=1,
    )  # fmt: skip
    noops: Count = setting(30, "A game starts after up to this many idle frames.", ge=0)
    fire: bool = setting(True, "The first two decisions of each life are replaced by FIRE.")
    clip_rewards: bool = setting(
        True, "The learner's rewards are clipped to -1 and 1. Returns never are.", fixed=True
    )

    def __str__(self) -> str:
        steps = [
            f"{'grey' if self.grey else 'colour'} {self.size}x{self.size} screens",
            f"a decision every {self.frame_skip} frames",
            f"up to {self.noops} no-ops at the start" * bool(self.noops),
            "FIRE for each new life" * self.fire,
            "clipped rewards" * self.clip_rewards,
        ]
        return ", ".join(filter(None, steps))
