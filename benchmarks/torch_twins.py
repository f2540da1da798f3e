"""PyTorch twins of the workloads, and their Opacus step.

A twin is built from the JAX model's own weights, and must match it in parameter count and in loss
before it is timed. Where PyTorch offers a choice, a twin uses the layers for which Opacus has its
fastest rules.
"""

import warnings
from typing import Any

import jax
import numpy as np
import torch
import torch.nn.functional as F
from opacus import PrivacyEngine
from opacus.layers.dp_rnn import RNNLinear
from timing import Skipped, Step, require_memory
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import Workload

FLAX_EPSILON = 1e-6


def _filled(layer: Any, weight: Any, bias: Any = None) -> Any:
    layer.weight.data.copy_(torch.tensor(np.array(weight)))
    if bias is not None:
        layer.bias.data.copy_(torch.tensor(np.array(bias)).flatten())
    return layer


def _linear(kernel: Any, bias: Any = None, kind: type = nn.Linear) -> nn.Linear:
    return _filled(kind(*kernel.shape, bias=bias is not None), kernel.T, bias)


def _conv(kernel: Any, bias: Any = None, **options: int) -> nn.Conv2d:
    size, _, inputs, outputs = kernel.shape
    layer = nn.Conv2d(inputs, outputs, size, bias=bias is not None, **options)
    return _filled(layer, kernel.transpose(3, 2, 0, 1), bias)


def _embedding(embedding: Any) -> nn.Embedding:
    return _filled(nn.Embedding(*embedding.shape), embedding)


def _layer_norm(scale: Any, bias: Any) -> nn.LayerNorm:
    return _filled(nn.LayerNorm(len(scale), FLAX_EPSILON), scale, bias)


def _mlp(p: Any) -> nn.Module:
    layers = [layer for i in range(4) for layer in (_linear(**p[f"Dense_{i}"]), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _cnn(p: Any) -> nn.Module:
    kernel, bias = p["Dense_1"]["kernel"], p["Dense_1"]["bias"]
    channels_first = kernel.reshape(4, 4, 32, -1).transpose(2, 0, 1, 3).reshape(kernel.shape)
    return nn.Sequential(
        *(_conv(**p["Conv_0"], stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(_conv(**p["Conv_1"], stride=2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), _linear(channels_first, bias), nn.Tanh(), _linear(**p["Dense_0"])),
    )


class ResNet(nn.Module):
    def __init__(self, p: Any):
        super().__init__()

        def block(i: int) -> nn.Module:
            if i % 3 == 1:  # At stride 2, Flax pads the far edges only.
                conv = [nn.ZeroPad2d((0, 1, 0, 1)), _conv(**p[f"Conv_{i}"], stride=2)]
            else:
                conv = [_conv(**p[f"Conv_{i}"], padding=1)]
            scale, bias = p[f"GroupNorm_{i}"]["scale"], p[f"GroupNorm_{i}"]["bias"]
            norm = _filled(nn.GroupNorm(16, len(scale), FLAX_EPSILON), scale, bias)
            return nn.Sequential(*conv, norm, nn.ReLU())

        self.blocks = nn.ModuleList(block(i) for i in range(10))
        self.head = _linear(**p["Dense_0"])

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks[0](x)
        for i in (1, 4, 7):
            x = self.blocks[i](x)
            x = x + self.blocks[i + 2](self.blocks[i + 1](x))
        return self.head(x.mean((2, 3)))


class Block(nn.Module):
    def __init__(self, p: Any, i: int):
        super().__init__()
        attention = p[f"MultiHeadDotProductAttention_{i}"]
        width, self.heads, _ = attention["query"]["kernel"].shape
        self.query, self.key, self.value, self.out = (
            _linear(attention[name]["kernel"].reshape(width, width), attention[name]["bias"])
            for name in ("query", "key", "value", "out")
        )
        self.norm = _layer_norm(**p[f"LayerNorm_{2 * i}"])
        self.mlp = nn.Sequential(
            _layer_norm(**p[f"LayerNorm_{2 * i + 1}"]),
            _linear(**p[f"Dense_{2 * i + 1}"]),
            nn.GELU("tanh"),
            _linear(**p[f"Dense_{2 * i}"]),
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = (
            layer(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, p: Any):
        super().__init__()
        self.tokens, self.positions = _embedding(**p["Embed_0"]), _embedding(**p["Embed_1"])
        self.body = nn.Sequential(*(Block(p, i) for i in range(4)), _layer_norm(**p["LayerNorm_8"]))
        self.head = _linear(p["Embed_0"]["embedding"].T)
        self.head.weight = self.tokens.weight

    def forward(self, tokens: Tensor) -> Tensor:
        # Opacus needs a batch axis on the input of every layer.
        positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
        return self.head(self.body(self.tokens(tokens) + self.positions(positions)))


class LSTM(nn.Module):
    """Unlike Opacus's `DPLSTM`, it has Flax's single bias, and projects all inputs at once."""

    def __init__(self, p: Any):
        super().__init__()

        def gates(source: str, name: str) -> np.ndarray:
            cell = p["OptimizedLSTMCell_0"]
            return np.concatenate([cell[source + gate][name] for gate in "ifgo"], -1)

        self.embed, self.head = _embedding(**p["Embed_0"]), _linear(**p["Dense_0"])
        self.inputs = _linear(gates("i", "kernel"), gates("h", "bias"))
        self.recurrent = _linear(gates("h", "kernel"), kind=RNNLinear)

    def forward(self, tokens: Tensor) -> Tensor:
        h = c = torch.zeros(len(tokens), self.recurrent.in_features, device=tokens.device)
        states = []
        for x in self.inputs(self.embed(tokens)).unbind(1):
            i, f, g, o = (x + self.recurrent(h)).chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            states.append(h)
        return self.head(torch.stack(states).mean(0))


class Recommender(nn.Module):
    """The bilinear form is a `Linear` on the outer product, since that layer has a ghost rule."""

    def __init__(self, p: Any):
        super().__init__()
        self.users, self.items = _embedding(p["users"]), _embedding(p["items"])
        self.bilinear = _linear(p["bilinear"].reshape(len(p["bilinear"]), -1).T)
        self.head = _linear(p["head"][:, None])

    def forward(self, user: Tensor, history: Tensor) -> Tensor:
        outer = self.users(user)[:, :, None] * self.items(history).mean(1)[:, None, :]
        return self.head(self.bilinear(outer.flatten(1)).tanh())[:, 0]


TWINS = {
    "mlp": _mlp,
    "cnn": _cnn,
    "resnet": ResNet,
    "gpt": GPT,
    "lstm": LSTM,
    "recommender": Recommender,
}


class Criterion(nn.Module):
    """The workloads' losses. Ghost clipping sets `reduction` to get one for each example."""

    reduction = "mean"

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            losses = (outputs - targets) ** 2
        else:
            losses = F.cross_entropy(outputs.flatten(0, -2), targets.flatten(), reduction="none")
        losses = losses.reshape(len(targets), -1).mean(1)
        return losses if self.reduction == "none" else losses.mean()


def _tensor(array: jax.Array) -> Tensor:
    x = torch.tensor(np.array(array))
    if x.ndim == 4:
        return x.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)
    return x if x.is_floating_point() else x.long()


def twin(name: str, workload: Workload) -> tuple[nn.Module, list[Tensor]]:
    """Returns the twin and its batch, targets last. Raises if it differs from the JAX model."""
    params = jax.device_get(workload.params)
    model = TWINS[name](params.get("params", params))
    batch = [_tensor(x) for x in workload.batch]

    np.testing.assert_equal(
        sum(p.numel() for p in model.parameters()), sum(p.size for p in jax.tree.leaves(params))
    )
    rows = range(2)
    with jax.default_matmul_precision("highest"), torch.no_grad():
        loss = jax.jit(workload.loss)
        expected = [loss(workload.params, tuple(x[i] for x in workload.batch)) for i in rows]
        outputs = model(*(x[: len(rows)] for x in batch[:-1]))
        losses = [Criterion()(outputs[i, None], batch[-1][i, None]).item() for i in rows]
    np.testing.assert_allclose(losses, expected, rtol=1e-4, atol=1e-5)
    return model, batch


def _device() -> str:
    backend = jax.default_backend()
    if backend == "cpu":
        torch.set_flush_denormal(True)  # As XLA does.
        return "cpu"
    if backend == "gpu" and torch.cuda.is_available():
        torch.set_float32_matmul_precision("high")  # JAX's default there.
        return "cuda"
    raise Skipped(f"this PyTorch cannot use the {backend.upper()}")


def _per_example_bytes(model: nn.Module, mode: str) -> int:
    """A lower bound on what Opacus stores for one example, so nothing that fits is skipped."""
    if mode == "hooks":
        return sum(p.nbytes for p in model.parameters())
    dense = [m for m in model.modules() if type(m) not in (nn.Linear, nn.Embedding)]
    return max((p.nbytes for m in dense for p in m.parameters(recurse=False)), default=0)


def opacus_step(
    name: str, workload: Workload, mode: str, clip: float, noise: float, learning_rate: float
) -> Step:
    """The private step of the twin of `workload`, in Opacus's "ghost" or "hooks" mode."""
    warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook is firing")
    device = _device()
    model, batch = twin(name, workload)
    size = len(batch[0])
    require_memory(size * _per_example_bytes(model, mode))

    model.to(device)
    *inputs, targets = (x.to(device) for x in batch)
    criterion = Criterion()
    private, optimizer, *rest = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), learning_rate),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(*batch), batch_size=size),
        noise_multiplier=noise,
        max_grad_norm=clip,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    if mode == "ghost":
        criterion = rest[0]

    def run(steps: int) -> list[Tensor]:
        for _ in range(steps):
            try:
                outputs = private(*inputs)
            except NotImplementedError as error:
                raise Skipped(f"Opacus says: {error}") from None
            criterion(outputs, targets).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
        if device == "cuda":
            torch.cuda.synchronize()
        return list(model.parameters())

    return Step(run)
