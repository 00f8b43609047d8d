"""A small model in three releases, all of which compute the same function."""

import torch
from torch import nn

import confser as cs

WIDTH = 4


def first(*, versioned=False):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
            self.fc, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
            self.mix = nn.Parameter(torch.randn(WIDTH, WIDTH) / 2)

        def forward(self, x):
            return self.norm(self.fc(self.q(x).tanh() * self.k(x).cos() + self.v(x) @ self.mix).tanh())

    return _named(Block, 1 if versioned else None)


def second():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mlp = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH)
            self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
            self.mix = nn.Parameter(torch.randn(WIDTH, WIDTH))

        def forward(self, x):
            q, k, v = self.qkv(x).chunk(3, -1)
            return self.norm(self.mlp(q.tanh() * k.cos() + v @ self.mix).tanh())

        _fuse = cs.weights_migration(from_version=1)(fuse)

    return _named(Block, 2)


def third(migration=None):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(WIDTH), requires_grad=False)
            self.norm, self.mlp = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH)
            self.qk, self.v = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)
            self.mix, self.dropout = nn.Linear(WIDTH, WIDTH, bias=False), nn.Dropout(0.0)

        def forward(self, x):
            q, k = self.qk(x).chunk(2, -1)
            return (
                self.dropout(self.norm(self.mlp(q.tanh() * k.cos() + self.mix(self.v(x))).tanh())) * self.gain
            )

        _fuse = cs.weights_migration(from_version=1)(fuse)
        _split = cs.weights_migration(from_version=2)(migration or split)

    return _named(Block, 3)


def fuse(weights):
    weights.rename("fc", "mlp")
    weights.join(["q", "k", "v"], "qkv", axis=0)


def split(weights):
    weights.split("qkv", ["qk", "v"], sizes=[2 * WIDTH, WIDTH])
    weights.rename("mix", "mix.weight")
    weights.rearrange("mix.weight", lambda w: w.T)
    weights.add("gain")


def _named(cls, version):
    cls.__qualname__ = "Block"
    return cs.versioned("acme.Block", version=version)(cls) if version else cls


def model_of(block):
    return nn.Sequential(block(), nn.Sequential(block(), block()), nn.Linear(WIDTH, 2))


def run_of(block, optimizer=None, seed=0, wrap=lambda model: model):
    torch.manual_seed(seed)
    model = wrap(model_of(block).double())
    groups = [{"params": [p for p in model.parameters() if (p.ndim > 1) == large]} for large in (True, False)]
    groups[1] |= {"weight_decay": 0.0}
    return {"model": model, "optimizer": (optimizer or adamw)(groups), "step": 0}


def adamw(groups):
    return torch.optim.AdamW(groups, lr=0.01, amsgrad=True)


def loss_of(run):
    dtype = next(run["model"].parameters()).dtype
    x = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(run["step"]), dtype=dtype)
    return (run["model"](x) - x[:, :2]).square().mean()


def step(run):
    (loss := loss_of(run)).backward()
    run["optimizer"].step()
    run["optimizer"].zero_grad()
    run["step"] += 1
    return loss.item()


def losses(run, count=4):
    return [step(run) for _ in range(count)]


def trained(block, **options):
    losses(run := run_of(block, **options), 3)
    return run
