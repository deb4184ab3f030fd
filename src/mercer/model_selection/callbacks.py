"""Reporting a search to scikit-learn's callbacks, with the task tree of ``GridSearchCV``."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sklearn.base import BaseEstimator

from mercer.backends.arrays import Index, Input
from mercer.scikit_learn import index_method_params, safe_indexing

if TYPE_CHECKING:
    from sklearn.callback import CallbackContext


@dataclass
class CallbackTask:
    """A node of the task tree. Without a context, its methods do nothing.

    Attributes
    ----------
    search : estimator, optional
        The estimator that is passed to the hooks.
    context : sklearn.callback.CallbackContext, optional
    X, y : array-like, optional
        The training data of the whole search.
    metadata : dict
        The routed metadata of each hook, by the hook's name.
    n_subtasks : int
        The number of children that have been created.
    """

    search: BaseEstimator | None = None
    context: CallbackContext | None = None
    X: Input | None = None
    y: Input | None = None
    metadata: dict[str, dict[str, Any]] = field(default_factory=dict)
    n_subtasks: int = 0

    def create_subtask(self, name: str, max_subtasks: int | None = 0) -> CallbackTask:
        """Return a new child task `name`, with up to `max_subtasks` children (None if unknown)."""
        if self.context is None:
            return self
        context = self.context.subcontext(
            task_name=name,
            task_id=None if self.context.sequential_subtasks else self.n_subtasks,
            max_subtasks=max_subtasks,
            sequential_subtasks=max_subtasks == 0,  # the fits of a search run in parallel
        )
        self.n_subtasks += 1
        return CallbackTask(self.search, context, self.X, self.y, self.metadata)

    @contextmanager
    def call_hooks(
        self, sub_estimator: BaseEstimator | None = None, rows: Index | None = None
    ) -> Iterator[None]:
        """Call the callbacks' begin and end hooks around a fit of `sub_estimator` on `rows`."""
        if self.context is None:
            yield
            return
        propagate = self.context.propagate_callback_context
        with nullcontext() if sub_estimator is None else propagate(sub_estimator):
            self._call_hook("on_fit_task_begin", rows)
            try:
                yield
            finally:
                self._call_hook("on_fit_task_end", rows)

    def _call_hook(self, name: str, rows: Index | None) -> None:
        """Call the hook `name` of each callback, with the `rows` of the data, or all if None."""

        def select_rows(data: Input | None) -> Input | None:
            return data if data is None or rows is None else safe_indexing(data, rows)

        getattr(self.context, f"call_{name}")(
            estimator=self.search,
            X=lambda: select_rows(self.X),  # evaluated only if a hook has this parameter
            y=lambda: select_rows(self.y),
            metadata=index_method_params(self.X, self.metadata.get(name, {}), rows),
        )
