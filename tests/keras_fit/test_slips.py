"""What `jdp.keras.fit` flags before a run: adapted layers, private validation data and weights."""

import itertools
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from gradients.checks import floats
from lazy import Lazy
from optional import package

import jdp
from jdp._training import run

keras = package("keras")
package("jdp.keras")
layers = keras.layers
X = floats(0, 64, 3)
DATA = X, np.float32(X[:, :1] > 0)


def make_model(*first, shape=(3,)):
    model = keras.Sequential([keras.Input(shape), *first, layers.Dense(1, dtype="float32")])
    model.compile("sgd", "mse")
    return model


def fit(model, data=DATA, size=64, steps=1, **options):
    plan = jdp.Plan(dataset_size=size, batch_size=size, steps=steps, noise_multiplier=0, delta=1e-9)
    return jdp.keras.fit(model, data, plan, **{"clip": 1.0, "verbose": 0} | options)


@pytest.fixture
def flags(monkeypatch):
    """Gives the warnings of a call of `fit`, which it ends before the step is compiled."""

    def opened(*_):
        raise InterruptedError

    monkeypatch.setattr(run, "opened", opened)
    monkeypatch.setattr(keras.Model, "evaluate", lambda *_, **__: {})

    def call(*arguments, **options):
        recording = warnings.catch_warnings(record=True, action="always")
        with recording as caught, pytest.raises(InterruptedError):
            fit(*arguments, **options)
        assert all(warning.category is jdp.PrivacyWarning for warning in caught), caught[0]
        return [str(warning.message) for warning in caught]

    return call


def scaler(x=X, **options):
    layer = layers.Normalization(name="scaler", **options)
    layer.adapt(x)
    return layer


def binned():
    layer = layers.Discretization(num_bins=3, name="scaler")
    layer.update_state(X)  # These are the steps of `adapt`, which would import TensorFlow.
    layer.finalize_state()
    return layer


class Centred(layers.Layer):
    def adapt(self, x):
        self.centre = float(x.mean())

    def call(self, x):
        return x - self.centre


def centred():
    layer = Centred(name="scaler")
    layer.adapt(X)
    return layer


def in_a_lambda():
    layer = scaler()
    return layers.Lambda(lambda x: layer(x) / 2)


ADAPTED = {
    "columns": scaler,
    "one mean": lambda: scaler(axis=None),
    "other data": lambda: scaler(floats(1, 9, 3)),
    "bins": binned,
    "the user's own": centred,
    "nested": lambda: keras.Sequential([keras.Input((3,)), layers.Pipeline([scaler()])]),
    "lambda": in_a_lambda,
}


@pytest.mark.parametrize("make", ADAPTED.values(), ids=ADAPTED)
def test_an_adapted_layer_is_flagged_until_it_is_vouched_for(make, flags):
    model = make_model(layer := make())
    (message,) = flags(model)
    assert "'scaler'" in message and "If that data was private" in message
    assert ("This is a guess" in message) == (make is centred)
    assert flags(model, public=layer) == flags(model, public={"all": [model, X[0]]}) == []
    assert flags(model, public=model.layers[-1]) == [message]


def test_a_layer_that_was_adapted_on_images_or_on_one_column_is_flagged(flags):
    for x in (floats(0, 64, 4, 4, 1), X[:, :1]):
        model = make_model(scaler(x), layers.Flatten(), shape=x.shape[1:])
        (message,) = flags(model, (x, DATA[1]))
        assert "'scaler' (Normalization) was adapted" in message


def test_a_layer_whose_statistics_are_vouched_for_is_not_flagged(flags):
    model, statistics = make_model(scaler()), [X.mean(0), X.var(0)]
    assert flags(model, public=statistics) == []
    assert flags(model, public=statistics[0])


def test_saving_and_loading_keeps_what_is_known_of_a_layer(flags, tmp_path):
    given = layers.Normalization(mean=[1, 2, 3], variance=[1, 4, 9])
    edges = layers.Discretization([0.0, 1.0])
    second = binned()
    second.name = "second"
    make_model(layers.Normalization(), given, scaler(), second, edges).save(tmp_path / "m.keras")
    messages = flags(keras.saving.load_model(tmp_path / "m.keras"))
    assert [message.split("'")[1] for message in messages] == ["scaler", "second"]


def test_a_vocabulary_is_flagged_unless_the_layer_was_made_with_it(flags):
    class Lookup(layers.StringLookup):
        """The two members that are read, since Keras's own constructor needs TensorFlow."""

        def __init__(self, tokens, *, is_given):
            layers.Layer.__init__(self)
            self.tokens, self._has_input_vocabulary = tokens, is_given
            self.built = True

        def get_vocabulary(self, include_special_tokens=True):
            return ["[UNK]"] * include_special_tokens + list(self.tokens)

    learnt = Lookup("ab", is_given=False)
    lookups = [Lookup("ab", is_given=True), learnt, Lookup("", is_given=False)]
    holder = layers.Lambda(lambda x: x)
    holder.lookups = lookups
    (message,) = flags(make_model(holder))
    assert repr(learnt.name) in message


def test_the_report_has_what_is_known_and_no_guess():
    own = Centred(name="own")
    own.adapt(X)
    model = make_model(layer := scaler(), own)
    with pytest.warns(jdp.PrivacyWarning) as caught:
        report = fit(model, validation_data=(X[:32].copy(), DATA[1][:32].copy())).report
    known, *guesses = (str(warning.message) for warning in caught)
    assert report.warnings == (known,) and "'own'" not in str(report)
    assert ["This is a guess" in guess for guess in guesses] == [True, True]
    assert "the statistics in the adapted layer 'scaler'" in report.not_covered
    assert "does not hold" not in str(report)
    assert "scaler" not in str(fit(model, public=[layer, own]).report)


@pytest.mark.slow
def test_a_layer_made_from_a_budget_is_not_accused_at_a_million_rows():
    """There the noise is so small that the statistics look exact."""
    x = floats(0, 10**6, 3) + np.float32([5.3, 7.1, 9.7])
    terms = {"dataset_size": len(x), "batch_size": 64, "steps": 1}
    budget = jdp.Budget(epsilon=3, delta=1e-7, statistics=0.9, **terms)
    mean, std = (ask(x, bounds=(0, 15), share=0.5) for ask in (budget.mean, budget.std))
    model = make_model(layers.Normalization(mean=mean, variance=std**2))
    history = jdp.keras.fit(model, (x, x[:, 0] > 5), budget.plan(), clip=1.0, verbose=0)
    assert history.report.warnings == ()


def table(kind, size, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(size, 1 if kind == "one column" else 3))
    if kind in ("binary", "sorted", "skewed"):
        x = x > (1.5 if kind == "skewed" else 0)
    if kind == "scores":
        x = np.round(3 * x)
    rows = np.float32(np.c_[x, rng.random(size) < 0.3])
    if kind == "sorted":
        rows = rows[np.lexsort(rows.T)]
    return rows[:, :-1].copy(), rows[:, -1].copy()


def shuffled(part):
    return part[np.random.default_rng(0).permutation(len(part))]


VIEWS = {"same": lambda part: part, "view": lambda part: part[5::7]}
COPIES = {
    "copy": np.copy,
    "slice": lambda part: part[300:340].copy(),
    "shuffled": shuffled,
    "cast": lambda part: np.float64(part).reshape(len(part), -1),
}


@pytest.mark.parametrize("kind", ["real", "one column", "binary", "scores"])
def test_training_data_is_found_in_the_validation_data(kind, flags):
    data = table(kind, 500, 0)
    model = make_model(shape=data[0].shape[1:])
    for name, change in (VIEWS | COPIES).items():
        held_out = tuple(map(change, data))
        (message,) = flags(model, data, 500, validation_data=held_out)
        assert "holds the training data" in message, name
        assert ("This is a guess" in message) == (name in COPIES), name
        assert flags(model, data, 500, validation_data=held_out, public=held_out) == []


def test_training_rows_are_found_among_others_or_under_other_labels(flags):
    model, (x, y), (fresh, labels) = make_model(), table("real", 500, 0), table("real", 200, 1)
    mixed = shuffled(np.r_[fresh, x[:10]]), shuffled(np.r_[labels, y[:10]])
    assert flags(model, (x, y), 500, validation_data=mixed)
    assert flags(model, (x, y), 500, validation_data=(shuffled(x)[:200], labels))
    twice = np.r_[x[:250], x[:250]], np.r_[y[:250], y[:250]]
    assert flags(model, twice, 500, validation_data=(shuffled(x[:250]), shuffled(y[:250])))


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x) // 32

    def __getitem__(self, number):
        return tuple(part[32 * number :][:32].copy() for part in (self.x, self.y))


def test_the_container_hides_no_training_data(flags):
    model, (x, y) = make_model(), table("binary", 64, 0)
    frame = pd.DataFrame({"a": x[:, 0] > 0, "b": np.int64(x[:, 1]), "c": x[:, 2]})
    series = pd.Series(y, copy=True)
    for rows, is_guess in [(slice(None), False), (slice(9, 20), False), (np.arange(64), True)]:
        held_out = frame.iloc[rows], series.iloc[rows].copy()
        held_out = (held_out[0].copy(), held_out[1]) if is_guess else held_out
        (message,) = flags(model, (frame, series), validation_data=held_out)
        assert ("This is a guess" in message) == is_guess
    assert flags(model, list(zip(x, y, strict=True)), validation_data=[frame, series])
    assert flags(model, Lazy(*DATA), validation_data=tuple(map(shuffled, DATA)))
    for stream in (lambda: Batches(x, y), lambda: (batch for batch in [Batches(x, y)[1]])):
        assert flags(model, (x, y), validation_data=stream())
        vouched = stream()
        assert flags(model, (x, y), validation_data=vouched, public=[vouched]) == []

    inputs = {name: keras.Input((1,), name=name) for name in "abc"}
    joined = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(list(inputs.values()))))
    joined.compile("sgd", "mse")
    columns = {name: x[:, [place]] for place, name in enumerate("abc")}
    copies = {name: shuffled(columns[name]) for name in "cba"}
    assert flags(joined, (columns, y), validation_data=(copies, shuffled(y)))


@pytest.mark.parametrize("kind", ["real", "one column", "binary", "sorted", "skewed", "scores"])
def test_held_out_data_is_not_accused(kind, flags):
    model = make_model(shape=table(kind, 1, 0)[0].shape[1:])
    for size, held_out in [(20, 20), (64, 3), (64, 500), (1000, 200), (1000, 1000)]:
        fresh = table(kind, held_out, 1)
        assert flags(model, table(kind, size, 0), size, validation_data=fresh) == []


def test_designed_or_split_tables_are_not_accused(flags):
    every_row = np.float32(list(itertools.product(range(4), repeat=3)))
    x, y = table("binary", 128, 0)
    some, cycle = shuffled(every_row)[:40], np.tile(every_row[::9], (8, 1))
    pairs = [
        ((every_row, every_row[:, 0]), (some, some[:, 0])),
        ((cycle, cycle[:, 0]), (cycle[:24].copy(), cycle[:24, 0].copy())),
        ((x[::2], y[::2]), (x[1::2], y[1::2])),
        ((np.ones((64, 3)), np.ones(64)), (np.ones((64, 3)), np.ones(64))),
    ]
    model = make_model()
    for data, held_out in pairs:
        assert flags(model, data, validation_data=held_out) == []


def test_the_search_makes_no_copy_of_the_data(flags):
    x, y = floats(0, 100_000, 40), np.zeros(100_000, np.float32)
    model, held_out = make_model(shape=(40,)), (x[::-1].copy(), y.copy())
    tracemalloc.start()
    try:
        assert flags(model, (x, y), len(x), validation_data=held_out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 3


UNEVEN = np.float32(np.arange(64) == 37) * 8 + 1


@pytest.mark.parametrize(
    ("options", "is_flagged"),
    [
        ({"class_weight": {0: 1, 1: 9}}, True),
        ({"class_weight": {1: 9}}, True),
        ({"class_weight": {0: 1 / 9, 1: 1}, "clip": 0.1}, True),
        ({"class_weight": {0: 1 / 9, 1: 1}, "clip": jdp.Automatic()}, True),
        ({"class_weight": {0: 1, 1: 9}, "clip": jdp.PerLayer(1.0)}, True),
        ({"sample_weight": UNEVEN}, True),
        ({"data": list(zip(*DATA, UNEVEN, strict=True))}, True),
        ({"class_weight": {0: 1, 1: 9}, "clip": 9}, False),
        ({"class_weight": {0: 9, 1: 9}}, False),
        ({"sample_weight": UNEVEN / 9}, False),
        ({"sample_weight": UNEVEN - 1}, False),
    ],
)
def test_weights_that_clipping_would_cancel_are_flagged(options, is_flagged, flags):
    messages = flags(make_model(), **options)
    assert ["Scale the largest weight to 1" in text for text in messages] == [True] * is_flagged


def test_weights_scaled_as_advised_take_effect():
    """With a tenth of the labels positive and weighing nine times as much, the best guess is ½."""
    model = keras.Sequential(
        [keras.Input((1,)), layers.Dense(1, "sigmoid", bias_initializer="ones")]
    )
    model.compile(keras.optimizers.SGD(15.0), "binary_crossentropy")
    data = np.zeros((40, 1), np.float32), np.float32(np.arange(40) < 4)
    fit(model, data, 40, steps=10, class_weight={0: 1 / 9, 1: 1})
    assert 1 / (1 + np.exp(-model.get_weights()[1][0])) == pytest.approx(0.5, abs=1e-3)
