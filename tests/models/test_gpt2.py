"""examples/gpt2_parallel.py against the reference implementation. It downloads 350 MB."""

import pathlib
import subprocess
import sys

import numpy as np
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "gpt2_parallel.py"
MODEL, STEPS = "distilbert/distilgpt2", 12
# Its ids lie all over the vocabulary, so every rank's part of the embedding is used.
PROMPT = "Quantum mechanics puzzled Einstein, whereas zoology fascinated Darwin, who"


@pytest.fixture(scope="module")
def expected():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    with torch.no_grad():
        prompt = tokenizer(PROMPT, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=STEPS, do_sample=False)
        return tokens[0].numpy(), model(tokens).logits[0].numpy(), tokenizer.decode(tokens[0])


@pytest.mark.parametrize(
    "launcher", [[], ["-m", "jaxcoll", "run", "-n", "3"]], ids=["mesh", "processes"]
)
def test_logits_and_greedy_tokens_match(expected, launcher, tmp_path):
    tokens, logits, text = expected
    saved = tmp_path / "result.npz"
    command = [sys.executable, *launcher, EXAMPLE, PROMPT, "--steps", str(STEPS), "--save", saved]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=600)
    result = np.load(saved)
    print(f"The logits differ by at most {np.abs(result['logits'] - logits).max():.1e}.")
    np.testing.assert_array_equal(result["tokens"], tokens)
    np.testing.assert_allclose(result["logits"], logits, rtol=0, atol=1e-3)
    assert text.splitlines()[0] in printed.stdout
