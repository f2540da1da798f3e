"""GPT-2 in Flax, with optional LoRA adapters (Hu et al., 2021). It knows nothing about jdp.

Modules have the names that Hugging Face's checkpoints give them. Pretrained weights are in the
"params" collection, and the adapters in "lora".
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from huggingface_hub import hf_hub_download
from jax.typing import DTypeLike
from safetensors.flax import load_file
from safetensors.numpy import save_file
from tokenizers import Tokenizer

FILES = CONFIG, TOKENIZER, WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"
_SUPPORTED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "tie_word_embeddings": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


class Linear(nn.Module):
    features: int
    lora_rank: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        inputs, rank = x.shape[-1], self.lora_rank
        kernel = self.param("kernel", nn.initializers.normal(0.02), (inputs, self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        x = x.astype(self.dtype)
        y = x @ kernel.astype(self.dtype) + bias.astype(self.dtype)
        if rank:
            normal = nn.initializers.lecun_normal()
            down = self.variable("lora", "down", lambda: normal(self.make_rng(), (inputs, rank)))
            up = self.variable("lora", "up", jnp.zeros, (rank, self.features))
            y += x @ down.value.astype(self.dtype) @ up.value.astype(self.dtype)
        return y


class GPT2(nn.Module):
    """Maps the tokens of one sequence, `[length]`, to logits, `[length, vocabulary]`.

    Products are in `dtype`. The weights, the residual stream and the logits are float32.
    """

    vocabulary: int
    positions: int
    width: int
    hidden: int
    layers: int
    heads: int
    end_of_text: int
    norm_epsilon: float = 1e-5
    lora_rank: int = 0
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        def norm(name: str, x: jax.Array) -> jax.Array:
            return nn.LayerNorm(self.norm_epsilon, name=name)(x)

        def linear(name: str, features: int, x: jax.Array) -> jax.Array:
            return Linear(features, self.lora_rank, self.dtype, name=name)(x)

        embed = nn.Embed(self.vocabulary, self.width, name="wte")
        x = embed(tokens) + nn.Embed(self.positions, self.width, name="wpe")(
            jnp.arange(len(tokens))
        )
        causal = nn.make_causal_mask(tokens)
        for i in range(self.layers):
            qkv = linear(f"h.{i}.attn.c_attn", 3 * self.width, norm(f"h.{i}.ln_1", x))
            q, k, v = jnp.split(qkv.reshape(len(x), 3 * self.heads, -1), 3, axis=1)
            mixed = nn.dot_product_attention(q, k, v, mask=causal).reshape(x.shape)
            x += linear(f"h.{i}.attn.c_proj", self.width, mixed)
            hidden = nn.gelu(linear(f"h.{i}.mlp.c_fc", self.hidden, norm(f"h.{i}.ln_2", x)))
            x += linear(f"h.{i}.mlp.c_proj", self.width, hidden)
        # GPT-2's logits lie near -100, where bfloat16 has steps of ½. So their mean, which softmax
        # ignores, is kept out of the product and out of the gradient.
        x, mean = norm("ln_f", x), jax.lax.stop_gradient(embed.embedding.mean(0))
        centred = x.astype(self.dtype) @ (embed.embedding - mean).astype(self.dtype).T
        return centred.astype(jnp.float32) + jax.lax.stop_gradient(x @ mean)[:, None]


def locate(source: str, name: str) -> Path:
    """The path of one of a model's `FILES`. `source` is a folder, or a name on Hugging Face."""
    if not Path(source).is_dir():
        try:
            return Path(hf_hub_download(source, name))
        except (OSError, ValueError) as error:
            raise ValueError(
                f"{source} is not a folder, and Hugging Face gave no {name} for it: {error}"
            ) from error
    if not (path := Path(source, name)).is_file():
        raise ValueError(f"{source} has no {name}. A model's folder holds {', '.join(FILES)}.")
    return path


def load_tokenizer(source: str) -> Callable[[str], list[int]]:
    """Returns the model's function from text to tokens."""
    tokenizer = Tokenizer.from_file(str(locate(source, TOKENIZER)))
    if hasattr(tokenizer, "compile"):  # Needed from tokenizers 1.0, and absent before.
        tokenizer = tokenizer.compile()
    return lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids)


def _stored_name(module: str, leaf: str) -> str:
    return f"{module}.{'bias' if leaf == 'bias' else 'weight'}"


def load(
    source: str, lora_rank: int = 0, dtype: DTypeLike = jnp.float32
) -> tuple[GPT2, dict[str, Any]]:
    """Returns a pretrained model and its variables. New adapters leave its output unchanged."""
    config = json.loads(locate(source, CONFIG).read_text(encoding="utf-8"))
    for key, value in _SUPPORTED.items():
        if config.get(key, value) != value:
            raise ValueError(f"{source} has {key}={config[key]!r}, but this GPT-2 needs {value!r}.")
    model = GPT2(
        vocabulary=config["vocab_size"],
        positions=config["n_positions"],
        width=config["n_embd"],
        hidden=config.get("n_inner") or 4 * config["n_embd"],
        layers=config["n_layer"],
        heads=config["n_head"],
        end_of_text=config["eos_token_id"],
        norm_epsilon=config["layer_norm_epsilon"],
        lora_rank=lora_rank,
        dtype=dtype,
    )

    def init() -> Any:
        return model.init(jax.random.key(0), jnp.zeros(1, int))

    stored = load_file(locate(source, WEIGHTS))
    stored = {name.removeprefix("transformer."): value for name, value in stored.items()}
    params = {}
    for path, expected in flatten_dict(jax.eval_shape(init)["params"]).items():
        name = _stored_name(*path)
        if name not in stored or stored[name].shape != expected.shape:
            raise ValueError(f"{source} lacks {name} of shape {expected.shape}, as {CONFIG} needs.")
        params[path] = stored[name].astype(jnp.float32)
    variables = {"params": unflatten_dict(params)}
    if lora_rank:
        variables["lora"] = jax.jit(lambda: init()["lora"])()
    return model, variables


def save(folder: Path, source: str, variables: dict[str, Any]) -> None:
    """Writes a folder that `load` and Hugging Face's libraries read, with any adapters merged."""
    weights = flatten_dict(variables["params"])
    for module, adapter in variables.get("lora", {}).items():
        weights[module, "kernel"] += adapter["down"] @ adapter["up"]
    folder.mkdir(parents=True, exist_ok=True)
    stored = {_stored_name(*path): np.asarray(value) for path, value in weights.items()}
    save_file(stored, folder / WEIGHTS, metadata={"format": "pt"})
    for name in (CONFIG, TOKENIZER):
        (folder / name).write_bytes(locate(source, name).read_bytes())
