"""Generates text with a pretrained GPT-2 whose every matrix is split among the ranks.

pip install huggingface_hub safetensors tokenizers
python examples/gpt2_parallel.py "The prompt"                  # on a mesh of this process
jaxcoll run -n 2 examples/gpt2_parallel.py "The prompt"        # on a communicator

replicate   hands the checkpoint from the one rank that reads it to all
alltoallv   takes each token id to the rank that has its embedding, and the embedding back
allreduce   sums the ranks' parts of each attention and each feed-forward layer
allgather   joins the embedded sequence, and the logits
"""

import argparse
import functools
import json
import os
import pathlib
import sys

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxcoll

AXIS = "devices"


def load(model):
    """`(config, weights, tokenizer)`, from a folder or from the Hugging Face hub."""

    def path(name):
        if os.path.isdir(model):
            return pathlib.Path(model, name)
        return pathlib.Path(huggingface_hub.hf_hub_download(model, name))

    weights = {
        name.removeprefix("transformer."): value
        for name, value in safetensors.numpy.load_file(path("model.safetensors")).items()
        if not name.endswith(".attn.bias")  # The causal mask.
    }
    config = json.loads(path("config.json").read_text())
    return config, weights, path("tokenizer.json").read_text(encoding="utf-8")


def shard(weights, rank, n):
    """This rank's attention heads, hidden units and words. Everything else it keeps whole."""

    def part(x, axis):
        length = x.shape[axis] // n
        return lax.dynamic_slice_in_dim(x, rank * length, length, axis % x.ndim)

    def own(name, x):
        if name == "wte.weight":
            return part(jnp.pad(x, [(0, -len(x) % n), (0, 0)]), 0)
        if "c_attn" in name:
            return part(x.reshape(*x.shape[:-1], 3, -1), -1)
        if "c_fc" in name:
            return part(x, -1)
        return part(x, 0) if name.endswith("c_proj.weight") else x

    return {name: own(name, x) for name, x in weights.items()}


def embed(table, tokens, group, rank, n):
    """Each rank looks up its share of the sequence, in a table of which it has some rows."""
    ids = tokens.reshape(n, -1)[rank]
    owners = ids // len(table)
    order, counts = jnp.argsort(owners), jnp.bincount(owners, length=n)
    wanted, asked = jaxcoll.alltoallv(ids[order] % len(table), counts, group, capacity=len(tokens))
    rows, _ = jaxcoll.alltoallv(table[wanted], asked, group, capacity=len(ids))
    return jaxcoll.allgather(rows[jnp.argsort(order)], group, tiled=True)


def transform(w, config, x, group):
    def norm(x, name):
        x = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=epsilon)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def split_columns(x, name):
        return jnp.tensordot(x, w[f"{name}.weight"], 1) + w[f"{name}.bias"]

    def split_rows(x, name):
        return jaxcoll.allreduce(x @ w[f"{name}.weight"], group) + w[f"{name}.bias"]

    epsilon, head_width = config["layer_norm_epsilon"], config["n_embd"] // config["n_head"]
    x = x + w["wpe.weight"][: len(x)]
    for block in (f"h.{i}" for i in range(config["n_layer"])):
        qkv = split_columns(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
        q, k, v = qkv.reshape(len(x), 3, -1, head_width).swapaxes(0, 1)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += split_rows(attended.reshape(len(x), -1), f"{block}.attn.c_proj")
        hidden = jax.nn.gelu(split_columns(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc"))
        x += split_rows(hidden, f"{block}.mlp.c_proj")
    return norm(x, "ln_f")


def generate(weights, prompt, *, config, steps, group, rank, n):
    """The prompt with `steps` more tokens, each the likeliest, and the logits of every position."""
    w, length = shard(weights, rank, n), len(prompt) + steps

    def logits(tokens, positions):
        x = transform(w, config, embed(w["wte.weight"], tokens, group, rank, n), group)
        own = x[positions] @ w["wte.weight"].T
        joined = jaxcoll.allgather(own, group, axis=-1, tiled=True, to="invarying")
        return joined[..., : config["vocab_size"]]

    def step(i, tokens):
        return tokens.at[i].set(logits(tokens, i - 1).argmax())

    # Attention is causal, so what the later positions hold does not matter yet.
    tokens = lax.fori_loop(len(prompt), length, step, jnp.pad(prompt, (0, steps + -length % n)))
    return tokens[:length], logits(tokens, slice(length))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "prompt", nargs="?", default="When the ship reached the harbor, the captain"
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=20, help="how many tokens to add")
    parser.add_argument("--save", metavar="FILE.npz", help="write the tokens and logits there")
    args = parser.parse_args()

    jax.config.update("jax_default_matmul_precision", "highest")
    if "JAXCOLL_RANK" in os.environ:  # Set by `jaxcoll run`.
        ranks = jaxcoll.init()
        is_first = ranks.rank == 0
    else:
        jax.config.update("jax_num_cpu_devices", 4)
        devices = jax.local_devices() if jax.local_device_count() > 1 else jax.devices("cpu")
        ranks, is_first = Mesh(np.array(devices[: 4 if len(devices) >= 4 else 2]), (AXIS,)), True
    config, weights, tokenizer = jaxcoll.replicate(load(args.model) if is_first else None, ranks)

    n, tokenizer = ranks.size, tokenizers.Tokenizer.from_str(tokenizer)
    prompt, room = np.int32(tokenizer.encode(args.prompt).ids), config["n_positions"] // n * n
    if config["n_head"] % n:
        sys.exit(f"{n} ranks cannot share the model's {config['n_head']} attention heads equally.")
    if not 0 < len(prompt) <= len(prompt) + args.steps <= room:
        sys.exit(f"Give a prompt and --steps of 0 or more that make 1 to {room} tokens together.")

    run = functools.partial(generate, config=config, steps=args.steps, n=n)
    if isinstance(ranks, Mesh):

        @jax.shard_map(mesh=ranks, in_specs=P(), out_specs=P())
        def program(weights, prompt):
            return run(weights, prompt, group=AXIS, rank=lax.axis_index(AXIS))
    else:
        program = functools.partial(run, group=ranks, rank=ranks.rank)
    tokens, logits = jax.device_get(jax.jit(program)(weights, prompt))
    if is_first:
        print(tokenizer.decode(tokens.tolist()).rstrip())
        if args.save:
            np.savez(args.save, tokens=tokens, logits=logits)


if __name__ == "__main__":
    main()
