"""AdamW for XLA."""

from collections.abc import Callable
from typing import Any

import torch


class XLAAdamW(torch.optim.AdamW):
    """AdamW whose update is one graph for the whole run. Its state and its checkpoints are those of torch's AdamW.

    torch's passes the learning rate and the bias corrections as Python numbers. torch_xla writes a 0 or a 1 into the
    graph and merges equal numbers, so a new graph is compiled whenever one of them meets another, hundreds of steps
    in. `capturable=True` divides by the learning rate, which is 0 at the start of a warm-up.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                update_group(group, self.state)
        return loss


def update_group(group: dict[str, Any], states: Any) -> None:
    """One AdamW step for a parameter group, with `states` as the optimizer keeps them."""
    rate = float(group["lr"])
    beta1, beta2 = group["betas"]
    factors: dict[int, tuple[torch.Tensor, ...]] = {}
    for weight in group["params"]:
        gradient = weight.grad
        if gradient is None:
            continue
        state = states[weight]
        if not state:
            state.update(step=torch.tensor(0.0), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        # A checkpoint of fused AdamW puts the count on the device, where reading it would wait for each step.
        state["step"] = state["step"].cpu() + 1
        step = int(state["step"])
        if step not in factors:
            numbers = [1 - rate * group["weight_decay"], rate / (1 - beta1**step), (1 - beta2**step) ** 0.5]
            factors[step] = torch.tensor(numbers, dtype=torch.float32).to(weight.device).unbind()
        decay, step_size, correction = factors[step]
        mean = state["exp_avg"].lerp_(gradient, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        weight.mul_(decay).sub_(step_size * mean / (square.sqrt() / correction + group["eps"]))
