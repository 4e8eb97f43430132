"""The `self_play` section."""

from canter.core.settings import Count, Number, Section, setting


class SelfPlaySettings(Section):
    """The `self_play` section. Steps count the learning team's, unless a setting says otherwise."""

    window: Count = setting(10, "How many of the latest snapshots are kept.", ge=1, le=1000)
    snapshot_every: Count = setting(20_000, "Steps between two snapshots.", ge=1)
    swap_every: Count = setting(
        2000, "Steps that an opponent takes before its policy is drawn again.", ge=1
    )
    team_every: Count = setting(20_000, "Steps after which the next team learns.", ge=1)
    latest_share: Number = setting(
        0.5, "The chance that an opponent is the latest policy rather than a snapshot.", ge=0, le=1
    )
    initial_rating: Number = setting(1200, "The Elo rating at the start.")
    rating_step: Number = setting(1, "The most that one result moves a rating: Elo's K.", gt=0)
