"""Fine-tune a pretrained GPT-2 on your own text with differential privacy, in full or with LoRA.

    python examples/finetune_lm.py notes.txt
    python examples/finetune_lm.py /usr/share/games/fortunes/{people,work} --separator % --lora 8

The guarantee protects one record: a line, a paragraph, or the text between separator lines. Someone
who wrote several records is protected less. The defaults are sized for a few minutes on a small
CPU. On an accelerator, raise --batch-size first, then --steps and --length.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
from text_records import read_records

import jdp

PADDING, SHORTEST = -1, 8
EVALUATION_BATCH, TIMING_BATCH = 16, 64


class Outcome(NamedTuple):
    perplexity_before: float
    perplexity_after: float
    epsilon: float
    factored: int
    matrices: int


def tokenize(
    records: Sequence[str], encode: Callable[[str], list[int]], end: int, length: int
) -> np.ndarray:
    """One row for each record, between two `end` tokens, cut or padded to `length` predictions.

    Records are never packed together or split, since the guarantee is for one row.
    """
    rows = np.full((len(records), length + 1), PADDING, np.int32)
    for row, record in zip(rows, records, strict=True):
        tokens = [end, *encode(record), end][: length + 1]
        row[: len(tokens)] = tokens
    return rows


def without_padding(rows: np.ndarray, growth: int) -> Any:
    """The records, each to be run at the least of a few public lengths that holds it."""
    lengths = [rows.shape[1] - 1]
    while growth > 1 and lengths[0] // growth >= SHORTEST:
        lengths.insert(0, lengths[0] // growth)
    records = [row[row != PADDING] for row in rows]
    return jdp.by_length(records, lengths=[n + 1 for n in lengths], pad_value=PADDING)


def surprise(model: gpt2.GPT2, variables: Any, row: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The summed cross-entropy of a record's tokens, and their number."""
    tokens, real = jnp.maximum(row, 0), row[1:] != PADDING
    logits = model.apply(variables, tokens[:-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:])
    return jnp.where(real, losses, 0).sum(), real.sum()


def make_loss(model: gpt2.GPT2, frozen: Any) -> Callable[[Any, jax.Array], jax.Array]:
    """The loss of ONE record. The frozen weights are public, so they may reach it by closure."""

    def loss(trained: Any, row: jax.Array) -> jax.Array:
        total, count = surprise(model, frozen | trained, row)
        return total / jnp.maximum(count, 1)

    return loss


def perplexity(model: gpt2.GPT2, variables: Any, rows: np.ndarray) -> float:
    @jax.jit
    def evaluate(variables: Any, rows: jax.Array) -> jax.Array:
        totals, counts = jax.lax.map(
            lambda row: surprise(model, variables, row), rows, batch_size=EVALUATION_BATCH
        )
        return jnp.exp(totals.sum() / counts.sum())

    return float(evaluate(variables, rows))


def step_seconds(
    model: gpt2.GPT2, trained: Any, frozen: Any, optimizer: Any, shape: tuple[int, int], rounds: int
) -> np.ndarray:
    """Median times of a private and a non-private step, taken in turn on random tokens."""

    def plain_grad(loss: Any) -> Any:
        return jax.grad(lambda params, rows: jax.vmap(loss, (None, 0))(params, rows).mean())

    def timer(grad: Any, tx: Any) -> Callable[[], float]:
        def step(params: Any, frozen: Any, state: Any, rows: jax.Array) -> Any:
            updates, state = tx.update(grad(make_loss(model, frozen))(params, rows), state, params)
            return optax.apply_updates(params, updates), state

        rows = jax.random.randint(jax.random.key(0), shape, 0, model.vocabulary)
        inputs = jax.block_until_ready((trained, frozen, tx.init(trained), rows))
        compiled = jax.jit(step).lower(*inputs).compile()

        def seconds() -> float:
            start = time.perf_counter()
            jax.block_until_ready(compiled(*inputs))
            return time.perf_counter() - start

        return seconds

    privatize = jdp.privatize(clip=1.0, noise_multiplier=1.0, expected_batch_size=shape[0])
    private = timer(jdp.per_example_grad, optax.chain(privatize, optimizer))
    plain = timer(plain_grad, optimizer)
    return np.median([(private(), plain()) for _ in range(rounds)], axis=0)


def at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, not {text}")
        return int(text)

    return integer


def microbatch_size(text: str) -> int | str:
    return text if text == "auto" else at_least(1)(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def option(name: str, kind: Any, default: Any, text: str) -> None:
        text += "" if default is None else " (default: %(default)s)"
        parser.add_argument(name, type=kind, default=default, help=text)

    parser.add_argument("files", nargs="+", type=Path, help="text, by default one record a line")
    unit = parser.add_mutually_exclusive_group()
    unit.add_argument("--separator", help="the line between records, such as %%")
    unit.add_argument(
        "--paragraphs", dest="separator", action="store_const", const="", help="one record each"
    )
    option("--encoding", str, None, "of files that are not UTF-8 and have no byte-order mark")
    option("--model", str, "distilbert/distilgpt2", "a name on Hugging Face, or a folder")
    option("--lora", at_least(0), 0, "the rank of the adapters; 0 trains every weight")
    option("--epsilon", float, 8.0, "the privacy budget")
    option("--delta", float, 1e-5, "well below one over the number of records")
    option("--clip", float, 1.0, "the bound on one record's gradient norm")
    option("--steps", at_least(1), 16, "training steps")
    option("--batch-size", at_least(1), 64, "expected records in a step")
    option("--microbatch-size", microbatch_size, "auto", "records of --length in memory at once")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float32"],
        default="bfloat16",
        help="of the model's products",
    )
    option("--length", at_least(1), 24, "tokens kept from the start of each record")
    option("--growth", at_least(1), 2, "from one length class to the next; 1 pads all to --length")
    option("--learning-rate", float, None, "Adam's (default: 5e-4, or 3e-3 with --lora)")
    option("--held-out", at_least(1), 256, "records to evaluate on, at most a fifth of all")
    option("--timing-rounds", at_least(0), 3, "of the comparison with non-private training")
    option("--secret", int, None, "fixes the batches and the noise, to compare runs")
    option("--save", Path, None, "a folder for the fine-tuned model")
    return parser


def prepare(args: argparse.Namespace) -> tuple[gpt2.GPT2, Any, np.ndarray, np.ndarray, Any]:
    """Reads and checks all input. Returns the model, its variables, both splits and the plan."""
    files = dict.fromkeys(path.resolve() for path in args.files)
    if len(files) < len(args.files):
        raise ValueError("A file is named twice, which would weaken its protection. Name it once.")
    records = [
        record
        for path in args.files
        for record in read_records(path, separator=args.separator, encoding=args.encoding)
    ]
    held_out = max(1, min(args.held_out, len(records) // 5))
    if len(records) - held_out < args.batch_size:
        raise ValueError(
            f"Found {len(records)} record(s): too few to hold out {held_out} and fill a batch of "
            f"{args.batch_size}. Check --separator or --paragraphs, or lower --batch-size."
        )
    plan = jdp.Plan(
        dataset_size=len(records) - held_out,
        batch_size=args.batch_size,
        steps=args.steps,
        epsilon=args.epsilon,
        delta=args.delta,
    )
    model, variables = gpt2.load(args.model, args.lora, args.dtype)
    if args.length > model.positions:
        raise ValueError(
            f"--length is {args.length}, but the model reads {model.positions} at most."
        )
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)  # A bad path should not cost a training run.

    rows = tokenize(records, gpt2.load_tokenizer(args.model), model.end_of_text, args.length)
    rows = np.random.default_rng(0).permutation(rows)
    return model, variables, rows[held_out:], rows[:held_out], plan


def main(argv: Sequence[str] | None = None) -> Outcome:
    parser = make_parser()
    args = parser.parse_args(argv)
    try:
        model, frozen, train, held_out, plan = prepare(args)
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    unit = {None: "line", "": "paragraph"}.get(args.separator, "passage between separators")
    print(f"{len(train):,} records to train on and {len(held_out):,} held out, one for each {unit}")

    collection = "lora" if args.lora else "params"
    trained = {collection: frozen.pop(collection)}
    loss = make_loss(model, frozen)
    default_rate = 3e-3 if args.lora else 5e-4
    optimizer = optax.adam(default_rate if args.learning_rate is None else args.learning_rate)

    forms = [row.form for row in jdp.explain(loss, trained, train[:1]).rows if len(row.shape) == 2]
    factored = forms.count("factored")
    print(
        f"Training {sum(x.size for x in jax.tree.leaves(trained)):,} parameters: "
        f"{factored} of {len(forms)} weight matrices have factored gradients"
    )
    if args.timing_rounds:
        most = TIMING_BATCH if args.microbatch_size == "auto" else args.microbatch_size
        size = min(most, args.batch_size)
        shape = size, args.length + 1
        private, plain = step_seconds(model, trained, frozen, optimizer, shape, args.timing_rounds)
        print(
            f"A step on {size} records of {args.length} tokens: {private:.3g} s private, "
            f"{plain:.3g} s non-private ({private / plain:.2f}×)"
        )

    exact = model.clone(dtype=jnp.float32)
    before = perplexity(exact, frozen | trained, held_out)
    result = jdp.fit(
        lambda trained, example: loss(trained, example[0]),  # Its padding is mask enough.
        trained,
        without_padding(train, args.growth),
        optimizer,
        plan,
        clip=args.clip,
        microbatch_size=args.microbatch_size,
        secret=args.secret,
    )
    after = perplexity(exact, frozen | result.params, held_out)

    print(result.report)
    print(f"Held-out perplexity: {before:.1f} before, {after:.1f} after, at ε={result.epsilon:.2f}")
    print("The perplexities are not private: they come from the held-out records, with no noise.")
    if args.save:
        gpt2.save(args.save, args.model, frozen | result.params)
        print(f"Saved the model in {args.save}")
    return Outcome(before, after, result.epsilon, factored, len(forms))


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # Not every console can show ε.
    main()
