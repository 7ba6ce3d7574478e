"""A trial's own rate may kill units that the user's rate leaves alive."""

import kit
import torch
from torch import nn
from torch.nn import functional
from trials.learners import loop, trial


class Variational(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8))
        self.decoder = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 64))

    def forward(self, pixels):
        mean, log_variance = self.encoder(pixels).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2
        return self.decoder(code).sigmoid(), divergence


def evidence_bound(outputs, pixels):
    return functional.binary_cross_entropy(outputs[0], pixels, reduction="sum") + outputs[1]


def test_units_that_die_at_a_higher_rate_than_theirs_are_not_blamed():
    torch.manual_seed(0)
    pixels = torch.rand(256, 64) * (torch.rand(64) < 0.6)
    report = trial(loop(1e-3, Variational(), (pixels, pixels), loss=evidence_bound))
    assert kit.alarms(report) == []
    assert "relu" not in str(report.findings)
