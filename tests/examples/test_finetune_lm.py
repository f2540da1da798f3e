"""The fine-tuning example, offline on a tiny random GPT-2; and the real one against PyTorch."""

import json
import shutil

import finetune_lm
import gpt2
import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

WORDS = ["<end>", *(f"w{i}" for i in range(63))]
WIDTH = 32


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A one-layer GPT-2 in the layout of Hugging Face's checkpoints."""
    folder, rng = tmp_path_factory.mktemp("gpt2"), np.random.default_rng(0)
    config = {"vocab_size": 64, "n_positions": 32, "n_embd": WIDTH, "n_layer": 1, "n_head": 2}
    config |= {"model_type": "gpt2", "eos_token_id": 0, "layer_norm_epsilon": 1e-5}
    (folder / "config.json").write_text(json.dumps(config))

    weights = {"wte.weight": rng.normal(0, 0.2, (64, WIDTH))}
    weights["wpe.weight"] = rng.normal(0, 0.2, (32, WIDTH))
    for name in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        weights |= {f"{name}.weight": np.ones(WIDTH), f"{name}.bias": np.zeros(WIDTH)}
    linears = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4)}
    for name, (m, n) in (linears | {"mlp.c_proj": (4, 1)}).items():
        weights[f"h.0.{name}.weight"] = rng.normal(0, 0.05, (m * WIDTH, n * WIDTH))
        weights[f"h.0.{name}.bias"] = np.zeros(n * WIDTH)
    weights = {f"transformer.{name}": x.astype(np.float32) for name, x in weights.items()}
    save_file(weights, folder / "model.safetensors")

    vocabulary = {word: i for i, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<end>"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.fixture
def text(tmp_path):
    """Records that count upwards, saved as Windows would."""
    starts = np.random.default_rng(0).integers(1, 4, size=1000)
    lines = [" ".join(WORDS[start : 2 * start + 2]) for start in starts]
    (path := tmp_path / "text.txt").write_bytes("\r\n\r\n".join(lines).encode("utf-16"))
    return path


def test_a_record_is_one_row(folder):
    tokenizer = gpt2.load_tokenizer(str(folder))
    rows = finetune_lm.tokenize(["w4", "w0 w1 w2 w3 w4"], tokenizer, end=0, length=4)
    np.testing.assert_array_equal(rows, [[0, 5, 0, -1, -1], [0, 1, 2, 3, 4]])


def test_records_are_run_at_a_few_lengths_and_keep_their_tokens(folder):
    rows = finetune_lm.tokenize(["w4", "w1 " * 70], gpt2.load_tokenizer(str(folder)), 0, 64)
    data = finetune_lm.without_padding(rows, 2)
    assert data.lengths == (9, 17, 33, 65) and finetune_lm.without_padding(rows, 1).lengths == (65,)
    np.testing.assert_array_equal(data.take([0, 1]).record, rows)


@pytest.mark.slow
def test_perplexity_weighs_tokens_equally_and_ignores_padding(folder):
    model, variables = gpt2.load(str(folder))
    records = [[0, 5, 0], [0, 1, 2, 3, 4]]
    logs = [
        jax.nn.log_softmax(model.apply(variables, np.array(record[:i]))[-1])[record[i]]
        for record in records
        for i in range(1, len(record))
    ]
    rows = np.array([[*records[0], -1, -1], records[1]])
    expected = np.exp(-np.mean(logs))
    assert finetune_lm.perplexity(model, variables, rows) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_adapters_start_as_the_identity_and_merge_on_saving(folder, tmp_path):
    tokens = np.arange(8)
    plain, weights = gpt2.load(str(folder))
    model, variables = gpt2.load(str(folder), lora_rank=2)
    original = plain.apply(weights, tokens)
    np.testing.assert_allclose(model.apply(variables, tokens), original, atol=1e-6)

    variables["lora"] = jax.tree.map(
        lambda x: x + 0.1 * np.sin(np.arange(x.shape[1])), variables["lora"]
    )
    adapted = model.apply(variables, tokens)
    assert np.abs(adapted - original).max() > 0.1
    gpt2.save(tmp_path, str(folder), variables)
    np.testing.assert_allclose(plain.apply(gpt2.load(str(tmp_path))[1], tokens), adapted, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"model_type": "llama"}, "model_type='llama'"), ({"n_layer": 2}, r"lacks h\.1\.")],
)
def test_another_architecture_is_refused(folder, tmp_path, change, cause):
    config = shutil.copytree(folder, tmp_path / "other") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=cause):
        gpt2.load(str(config.parent))


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--batch-size", "900"], "1000 record(s): too few"), (["--separator", "%"], "no line")],
)
def test_bad_input_ends_with_its_cause(folder, text, options, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        finetune_lm.main([str(text), "--model", str(folder), *options])
    assert cause in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [[], pytest.param(["--lora", "4", "--microbatch-size", "32"], marks=pytest.mark.exhaustive)],
)
def test_private_fine_tuning_lowers_perplexity(folder, text, options, tmp_path, capsys):
    saved = tmp_path / "tuned"
    arguments = [str(text), "--model", str(folder), "--length", "6", "--learning-rate", "1e-2"]
    outcome = finetune_lm.main([*arguments, "--save", str(saved), *options])

    assert outcome.perplexity_after < 0.5 * outcome.perplexity_before
    assert 7.5 < outcome.epsilon <= 8
    assert "not private" in capsys.readouterr().out
    before, after = (gpt2.load(str(path))[1]["params"]["wte"] for path in (folder, saved))
    assert np.array_equal(before["embedding"], after["embedding"]) == bool(options)
    if not options:
        assert outcome.factored == outcome.matrices == 6


@pytest.mark.slow
def test_logits_match_hugging_faces_pytorch_model():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    name = "distilbert/distilgpt2"
    sentence = "A promise about one record is worth little unless every step of training keeps it. "
    tokens = gpt2.load_tokenizer(name)(4 * sentence)
    with torch.no_grad():
        reference = transformers.GPT2LMHeadModel.from_pretrained(name).eval()
        expected = reference(torch.tensor([tokens])).logits[0].numpy()

    model, variables = gpt2.load(name)
    with jax.default_matmul_precision("highest"):
        error = np.abs(jax.jit(model.apply)(variables, np.array(tokens)) - expected).max()
    print(f"Largest difference in {expected.shape} logits: {error:.2e}")
    assert error < 1e-3
