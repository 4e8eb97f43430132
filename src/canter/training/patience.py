"""Counting the evaluations since the metric that a run goes by last improved."""

from collections.abc import Mapping

from canter.config.evaluation import EvaluationSettings, is_evaluation
from canter.selfplay.league import RATING


class Patience:
    """Follows `evaluation.metric` through a run's rows of metrics.

    It holds nothing but what the rows say, so a resumed run gives it the earlier rows again.
    """

    def __init__(self, settings: EvaluationSettings) -> None:
        self._settings = settings
        self.record: float | None = None
        """The highest `EvaluationSettings.merit` so far, or None if no row has had the metric."""
        self._evaluations_without_gain = 0

    def add(self, row: Mapping[str, float]) -> None:
        merit = self._settings.merit(row)
        if self._settings.goes_by_return:  # In self-play, the return does not measure progress.
            merit = row.get(RATING, merit)
        if merit is not None and (self.record is None or merit > self.record):
            self.record, self._evaluations_without_gain = merit, 0
        elif self.record is not None and is_evaluation(row):
            self._evaluations_without_gain += 1

    @property
    def has_run_out(self) -> bool:
        """Whether `evaluation.patience` evaluations in a row have brought no gain."""
        most = self._settings.patience
        return most is not None and self._evaluations_without_gain >= most
