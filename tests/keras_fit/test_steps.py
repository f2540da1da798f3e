"""One step of `jdp.keras.fit`, against Keras's own `fit` and against a float64 loop."""

import jax
import numpy as np
import pytest
import reference
from gradients.checks import floats
from optional import package

import jdp

keras = package("keras")
package("jdp.keras")
layers, L2 = keras.layers, keras.regularizers.L2
N, RATE = 6, 0.5
LABELS = np.arange(N, dtype=np.int32) % 3
TOKENS = np.int32(np.random.default_rng(0).integers(1, 50, (N, 4)) * np.tri(N, 4))
CLASSIFY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def dense():
    first = layers.Dense(32, "tanh", kernel_regularizer=L2(0.02), activity_regularizer=L2(0.01))
    last = layers.Dense(3, bias_regularizer=keras.regularizers.L1(0.1), bias_initializer="ones")
    return keras.Sequential([keras.Input((24,)), first, last]), floats(0, N, 24), 2


def cnn():
    body = [layers.Conv2D(8, 3, activation="tanh"), layers.MaxPooling2D(), layers.Conv2D(32, 2)]
    head = [layers.GroupNormalization(2), layers.Flatten(), layers.Dense(3)]
    return keras.Sequential([keras.Input((7, 7, 1)), *body, *head]), floats(0, N, 7, 7, 1), 2


def lstm():
    body = [layers.Embedding(50, 24, mask_zero=True), layers.LSTM(24), layers.Dense(3)]
    return keras.Sequential([keras.Input((4,), dtype="int32"), *body]), TOKENS, 4


def transformer():
    x = layers.Embedding(50, 32)(tokens := keras.Input((4,), dtype="int32"))
    x = layers.LayerNormalization()(
        x + layers.MultiHeadAttention(2, 16)(x, x, use_causal_mask=True)
    )
    x = x + layers.Dense(32)(layers.Dense(64, "gelu")(x))
    return keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x))), TOKENS, 8


def built(make, loss=CLASSIFY):
    keras.utils.set_random_seed(0)
    model, x, factored = make()
    model.compile(keras.optimizers.SGD(RATE), loss)
    return model, x, factored


def weights(model):
    return [np.array(v.value, float) for v in model.trainable_variables]


def gradient_of(step, model):
    before = weights(model)
    step()
    return [(old - new) / RATE for old, new in zip(before, weights(model), strict=True)]


def private(model, data, clip=np.inf, **options):
    plan = jdp.Plan(dataset_size=N, batch_size=N, steps=1, noise_multiplier=0, delta=1e-5)
    return gradient_of(
        lambda: jdp.keras.fit(model, data, plan, clip=clip, verbose=0, **options), model
    )


def ordinary(model, *data, **options):
    return gradient_of(lambda: model.fit(*data, batch_size=N, verbose=0, **options), model)


def loss_of(model):
    def loss(params, example):
        (x, y), others = example, [v.value for v in model.non_trainable_variables]
        logits, _, extra = model.stateless_call(params, others, x[None], return_losses=True)
        return sum(extra) - jax.nn.log_softmax(logits[0])[y]

    return loss


MODELS = [dense, *(pytest.param(make, marks=pytest.mark.slow) for make in (cnn, lstm, transformer))]


@pytest.mark.parametrize("make", MODELS)
def test_without_noise_or_clipping_a_step_is_that_of_keras(make):
    (model, x, _), (twin, _, _) = built(make), built(make)
    reference.assert_close(private(model, (x, LABELS)), ordinary(twin, x, LABELS))


@pytest.mark.parametrize("make", MODELS)
def test_a_clipped_step_is_that_of_the_loop_and_its_matrices_are_factored(make):
    model, x, factored = built(make)
    params = [v.value for v in model.trainable_variables]
    assert len(reference.factored(loss_of(model), params, (x, LABELS))) == factored
    keras.config.set_dtype_policy("float64")
    try:
        with jax.enable_x64(True):
            wide = loss_of(built(make)[0])
            each = reference.loop_gradients(wide, params, (x, LABELS))
    finally:
        keras.config.set_dtype_policy("float32")
    clip = float(np.median([reference.norm(leaves) for leaves in each]))
    expected = [total / N for total in reference.clip_and_sum(each, clip)]
    reference.assert_close(private(model, (x, LABELS), clip), expected)


def test_several_inputs_and_outputs_with_weights_lora_and_frozen_layers():
    def make():
        a, b = keras.Input((24,), name="a"), keras.Input((5,), name="b")
        frozen, norm = layers.Dense(8, trainable=False), layers.BatchNormalization(trainable=False)
        h = layers.Dense(16, lora_rank=2)(layers.Concatenate()([a, norm(frozen(b))]))
        h = layers.SpectralNormalization(layers.Dense(16, kernel_regularizer=L2(0.1)))(h)
        outputs = {"kind": layers.Dense(3)(h), "size": layers.Dense(1)(h)}
        return (
            keras.Model({"a": a, "b": b}, outputs),
            {"a": floats(0, N, 24), "b": floats(1, N, 5)},
            0,
        )

    losses = {
        "kind": keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="sum"),
        "size": keras.losses.Huber(reduction="sum"),
    }
    (model, x, _), (twin, _, _) = built(make, losses), built(make, losses)
    y, scales = {"kind": LABELS, "size": floats(2, N)}, np.arange(N, dtype="f4") / 4
    got = private(model, (x, y), sample_weight=scales)
    reference.assert_close(got, ordinary(twin, x, y, sample_weight=scales))
    reference.assert_close(*([v.value for v in m.non_trainable_weights] for m in (model, twin)))


@pytest.mark.slow
def test_records_of_different_lengths_train_as_padded_ones_do():
    def trained(x, public):
        keras.utils.set_random_seed(0)
        body = [layers.Embedding(50, 4, mask_zero=True), layers.GlobalAveragePooling1D()]
        model = keras.Sequential([keras.Input((None,), dtype="int32"), *body, layers.Dense(3)])
        model.compile(keras.optimizers.SGD(RATE), CLASSIFY)
        plan = jdp.Plan(dataset_size=N, batch_size=N, steps=1, noise_multiplier=1, delta=1e-5)
        jdp.keras.fit(
            model,
            (x, LABELS),
            plan,
            clip=0.1,
            secret=0,
            verbose=0,
            validation_data=(public, np.zeros(2)),
        )
        return model.get_weights(), np.array(model.history.history["val_loss"])

    data = jdp.by_length([row[row > 0] for row in TOKENS], lengths=(2, 4))
    public = jdp.by_length([[7], [8, 9]], lengths=(2, 4)), np.array([[7, 0], [8, 9]])
    reference.assert_close(trained(data, public[0]), trained(TOKENS, public[1]), 1e-5)


def test_class_weights_and_a_mixed_policy():
    def make():
        first = layers.Dense(32, "tanh", dtype="mixed_float16")
        return keras.Sequential([keras.Input((24,)), first, layers.Dense(3)]), floats(0, N, 24), 0

    (model, x, _), (twin, _, _) = built(make), built(make)
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE)), CLASSIFY)
    options = {"class_weight": {0: 3.0, 2: 0.5}}
    got = private(model, (x, LABELS), **options)
    reference.assert_close(got, ordinary(twin, x, LABELS, **options), 3e-3)


def test_dropout_draws_for_each_example_and_leaves_no_secret():
    """The gradient of a weight counts the examples that kept its input."""
    dropout = layers.Dropout(0.5, seed=1)
    model = keras.Sequential([keras.Input((4000,)), dropout, layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(RATE), lambda _, y: y)
    seeds = [np.array(v.value) for v in model.non_trainable_variables]
    (counts,) = private(model, (np.ones((N, 4000)), np.ones(N)))
    counts = counts * N / 2
    assert counts.mean() == pytest.approx(N / 2, rel=0.05)
    assert counts.var() == pytest.approx(N / 4, rel=0.1)
    np.testing.assert_array_equal([v.value for v in model.non_trainable_variables], seeds)
