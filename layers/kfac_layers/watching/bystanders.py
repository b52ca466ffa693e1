"""The user's own watchers of gradients, which are meant for the loss's backward pass and for no other."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


class Bystanders:
    def __init__(self) -> None:
        self.retaining: list[weakref.ref[Tensor]] = []
        self.hooks: list[Any] = []  # the lists and dictionaries in which torch keeps them

    def send_away(self, parameters: Iterable[Tensor]) -> Callable[[], None]:
        """Switch the hooks off. Return a function that switches them on, and puts the retained gradients back."""
        containers = [*self.hooks, *(tensor._backward_hooks for tensor in parameters)]
        saved = [(each, each.copy()) for each in {id(each): each for each in containers if each}.values()]
        retained = [(tensor, tensor.grad) for reference in self.retaining if (tensor := reference()) is not None]
        for container, _ in saved:
            container.clear()

        def bring_back() -> None:
            while saved:
                container, hooks = saved.pop()
                (container.update if isinstance(container, dict) else container.extend)(hooks)
            while retained:
                tensor, gradient = retained.pop()
                tensor.grad = gradient

        return bring_back
