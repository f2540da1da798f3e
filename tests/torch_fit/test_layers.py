"""Scans over equal layers, gradient checkpoints, and randomness for each example."""

import re

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_fit import by_hand, tiny_models

import jdp
import jdp.torch
from jdp._torch import weights
from jdp._torch.objective import Objective

KEY = jax.random.key(0)


def unchecked(model, loss=None):
    objective = Objective(model, loss)
    return weights.masters(objective.trained), objective


def products(model, example, loss=None):
    """How many products of matrices the compiler is given for the forward pass."""
    params, objective = unchecked(model, loss)
    return str(jax.make_jaxpr(objective)(params, example, KEY)).count("dot_general")


class Block(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.linear, self.scale = nn.Linear(4, 4), scale
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x, first):
        return x + self.scale * self.linear(x * first + self.shift).tanh()


class Tower(nn.Module):
    """Its layers have weights and buffers of their own, share an input, and are all read."""

    def __init__(self, scales, call=lambda layer, *args: layer(*args)):
        super().__init__()
        torch.manual_seed(0)
        self.entry, self.layers = nn.Linear(4, 4), nn.ModuleList(map(Block, scales))
        self.layers[1].linear.bias.requires_grad_(False)
        self.call = call

    def forward(self, x):
        first = self.entry(x)
        states = [first + 1]
        for layer in self.layers:
            states.append(self.call(layer, states[-1], first))
        return sum(k * state for k, state in enumerate(states)).square().mean()


def checkpointed(is_reentrant):
    return lambda layer, *args: checkpoint(layer, *args, use_reentrant=is_reentrant)


def forward(model, x):
    return model(x)


@pytest.mark.parametrize(
    ("tower", "layers_compiled"),
    [
        (Tower([0.5] * 8 + [0.25]), 2),
        (Tower([0.5] * 3, checkpointed(False)), 1),
        (Tower([0.5, 0.25], checkpointed(True)), 2),
    ],
)
def test_equal_layers_are_compiled_once_and_give_the_same_update(tower, layers_compiled):
    x = torch.randn(3, 4)
    assert products(tower, x[0].numpy(), forward) == 1 + layers_compiled
    by_hand.assert_matches(tower, x, forward)


def test_gradient_checkpointing_saves_memory():
    model, _ = tiny_models.with_lora(*tiny_models.decoder("llama", num_hidden_layers=6))
    ids = np.ones((4, 256), np.int32)

    def temporary_bytes():
        params, objective = unchecked(model)
        step = jax.jit(jdp.clipped_grad(objective, 1.0))
        lowered = step.lower(params, {"input_ids": ids, "labels": ids}, key=KEY)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    before = temporary_bytes()
    model.gradient_checkpointing_enable()
    assert temporary_bytes() < 0.6 * before


def draws(model, example, loss, count=2000):
    """The metrics of a loss, under many keys."""
    params, objective = unchecked(model, loss)
    keys = jax.random.split(KEY, count)
    return jax.jit(jax.vmap(lambda key: objective(params, example, key)[1]))(keys)


def test_each_example_and_layer_has_a_dropout_mask_of_its_own():
    layers = nn.Sequential(*(nn.Dropout(0.1) for _ in range(8)))  # These are scanned.
    model = nn.Sequential(layers, nn.Dropout(0.25), nn.Linear(500, 1, bias=False)).eval()
    params, example_loss = jdp.torch.as_function(model, forward)
    grad = jax.jit(jdp.per_example_grad(example_loss))
    masks = jdp.to_dense(grad(params, np.ones((4, 500), np.float32), key=KEY))["2.weight"][:, 0]
    kept = 0.9**8 * 0.75
    np.testing.assert_allclose(masks[masks != 0], 1 / kept, rtol=1e-5)
    assert (masks != 0).mean() == pytest.approx(kept, abs=0.03)
    assert np.abs(np.corrcoef(masks) - np.eye(4)).max() < 0.15


def test_random_operators_have_the_distributions_of_pytorch():
    lstm = nn.LSTM(1, 1, 2, dropout=0.5)
    for weight in lstm.parameters():
        nn.init.ones_(weight)

    def loss(model, x):
        ones = x.new_ones(1, 4, 1)
        found = {
            "attention": nn.functional.scaled_dot_product_attention(
                ones, ones, ones, dropout_p=0.3
            ),
            "channels": nn.functional.dropout1d(x[None], 0.4),
            "lstm": model(x[:, :1])[0],
            "native": torch.native_dropout(x, 0.2, True)[0],
            "normal": torch.normal(x, 2.0) + torch.randn_like(x) + x.clone().normal_(1, 3),
            "uniform": torch.rand_like(x) + x.clone().uniform_(2, 5),
            "integers": torch.randint(2, 6, (3,)) + torch.randperm(3),
            "exponential": x.clone().exponential_(2),
        }
        return x.sum(), {name: y.flatten()[0].float().detach() for name, y in found.items()}

    torch.manual_seed(0)
    expected = [loss(lstm, torch.ones(1, 2))[1] for _ in range(1000)]
    for name, found in draws(lstm, np.ones(2, np.float32), loss).items():
        theirs = np.array([each[name] for each in expected], float)
        assert float(found.mean()) == pytest.approx(theirs.mean(), abs=0.15 * theirs.std()), name
        assert float(found.std()) == pytest.approx(theirs.std(), rel=0.15), name


def test_layerdrop_is_drawn_for_each_example():
    model, batch = tiny_models.whisper()
    encoder = model.model.encoder
    features = batch["input_features"][:1]
    kept = encoder(features).last_hidden_state[0, 0, 0].item()
    encoder.layerdrop = 1.0
    dropped = encoder.train()(features).last_hidden_state[0, 0, 0].item()

    def loss(model, x):
        states = model(x).last_hidden_state
        return states.sum(), states[0, 0, 0]

    encoder.layerdrop = 0.3
    found = np.asarray(draws(encoder, features[0].numpy(), loss, 500))
    is_dropped = np.isclose(found, dropped, atol=1e-5)
    assert (is_dropped != np.isclose(found, kept, atol=1e-5)).all()
    assert is_dropped.mean() == pytest.approx(0.3, abs=0.06)


def test_a_scales_gradient_is_summed_in_float32_and_over_the_batch_of_one_too():
    """A sum of products that keeps that axis is 80 times as slow on a CPU."""
    model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Tanh(), torch.nn.RMSNorm(8))
    params, loss = unchecked(model.bfloat16(), lambda model, x: model(x.bfloat16()).tanh().sum())
    program = jax.make_jaxpr(jax.grad(loss))(params, np.ones((5, 8), "f4"), None)
    sums = re.findall(r"(\w+\[[\d,]*8\]) = reduce_sum", str(program))
    assert sums == ["f32[8]"] * 3
