import torch

from lightning_modules.devices import cut_graph
from lightning_modules.optimizers import AdamW, Muon
from tests.xla.harness import counters

STEPS = 400


def descend(kind, device, state=None):
    """Warm up from zero and decay to zero. By the end, the bias corrections have rounded to 1."""
    counters()  # It imports torch_xla, which registers the device.
    generator = torch.Generator().manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(3, 5, generator=generator).to(device))
    optimizer = kind([weight], betas=(0.9, 0.95), weight_decay=0.1)
    if state:
        optimizer.load_state_dict(state)
    history = []
    for step in range(STEPS + 1):
        optimizer.param_groups[0]["lr"] = 1e-2 * min(step / 10, 1 - step / STEPS)
        weight.grad = torch.randn(3, 5, generator=generator).to(device)
        optimizer.step()
        cut_graph(weight.device)
        history.append(counters())
    return weight.detach().cpu(), history, optimizer.state_dict()


def test_adamw_matches_torchs_and_never_recompiles_or_reads():
    weight, history, _ = descend(AdamW, "xla")
    torch.testing.assert_close(weight, descend(torch.optim.AdamW, "cpu")[0], atol=1e-5, rtol=0)
    assert history[-1] == history[1]


def test_adamw_continues_from_the_state_of_fused_adamw():
    def fused(*arguments, **settings):
        return torch.optim.AdamW(*arguments, fused=True, **settings)

    weight, history, _ = descend(AdamW, "xla", descend(fused, "cpu")[2])
    torch.testing.assert_close(weight, descend(fused, "cpu", descend(fused, "cpu")[2])[0], atol=1e-5, rtol=0)
    assert history[-1] == history[1]


def test_muon_matches_the_cpus_and_never_recompiles_or_reads():
    def muon(weights, betas, weight_decay):
        return Muon([{"params": weights, "muon": True, "weight_decay": weight_decay}], 1e-2, betas)

    weight, history, _ = descend(muon, "xla")
    torch.testing.assert_close(weight, descend(muon, "cpu")[0], atol=1e-4, rtol=0)
    assert history[-1] == history[1]
