"""The interface through which the recorder tells a watch of the loop's calls."""

from torch import nn
from torch.optim import Optimizer

from trainlab.tracing.loop.models import Module
from trainlab.tracing.loop.places import Place
from trainlab.tracing.torch_call import Args, Kwargs


class Follower:
    """Is told of the moments at which a watch has work of its own. The clock stands meanwhile."""

    def before_batch(self) -> None: ...

    def on_batch(self, batch: object) -> None: ...

    def on_forward(
        self, module: Module, called: nn.Module, place: Place, args: Args, kwargs: Kwargs
    ) -> None: ...

    def after_forward(self, called: nn.Module, args: Args, kwargs: Kwargs, output: object) -> None:
        """`output` may be the error that the call raised."""

    def on_loss(self, function: str, scores: object, target: object) -> None:
        """One of torch's losses, such as `cross_entropy_loss`, is about to be computed."""

    def before_backward(self, loss: object) -> None: ...

    def after_backward(self) -> None: ...

    def before_counted_backward(self, loss: object) -> None:
        """In a step that is only counted, in place of `before_backward`."""

    def after_counted_backward(self) -> None: ...

    def before_step(self, optimizer: Optimizer) -> None:
        """Unless the step is only counted."""

    def after_step(self) -> None: ...
