"""`convert` on transformers' models that have a causal convolution. `make test-torch-newest` runs these."""

import copy
import subprocess
import sys

import pytest
import torch

import ckbuilder.torch as ck

# The library would take the tests' `kernels` for its own package of that name.
with pytest.MonkeyPatch.context() as patch:
    patch.setitem(sys.modules, "kernels", None)
    transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

SIZES = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3}
ATTENTION = {"intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
LINEAR = {f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
CONFIGS = {
    "Mamba": {"state_size": 4},
    "Lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "Qwen3Next": ATTENTION
    | LINEAR
    | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8, "mlp_only_layers": [0, 1]},
}


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)


def models(name, **changes):
    """A stock model, and a converted copy of it."""
    config = getattr(transformers, f"{name}Config")(**SIZES | CONFIGS[name] | changes)
    stock = getattr(transformers, f"{name}ForCausalLM")(config).eval()
    return stock, ck.convert(copy.deepcopy(stock))


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CONFIGS)
def test_training(name, launches):
    (stock, model), ids = models(name), torch.randint(16, (2, 9))
    stock(ids, labels=ids, use_cache=False).loss.backward()
    assert not launches
    model(ids, labels=ids, use_cache=False).loss.backward()
    rows = ck.report(model)
    assert {row.status for row in rows} == {"converted"}
    assert [each.direction for each in launches] == ["forward"] * len(rows) + ["backward"] * len(rows)
    assert_same([each.grad for each in model.parameters()], [each.grad for each in stock.parameters()])

    launches.clear()
    ck.revert(model)(ids)
    assert not launches


@pytest.mark.parametrize("name", CONFIGS)
def test_generation(name, launches):
    ids, options = torch.randint(3, 16, (2, 5)), {"output_logits": True, "return_dict_in_generate": True}
    expected, got = (each.generate(ids, min_new_tokens=4, max_new_tokens=4, **options) for each in models(name))
    assert_same(got.logits, expected.logits)
    assert sum("conv_state" in each.arrays for each in launches) == len(launches) * 3 / 4 > 0


@torch.no_grad()
def test_packed_sequences_stay_apart():
    (stock, model), x = models("Lfm2"), torch.randn(1, 9, 16)
    apart = torch.cat([stock.model.layers[0].conv(each) for each in x.split([4, 5], 1)], 1)
    assert_same(model.model.layers[0].conv(x, seq_idx=torch.tensor([[0] * 4 + [1] * 5], dtype=torch.int32)), apart)


@torch.no_grad()
def test_a_compiled_layer_is_one_graph(launches):
    (stock, model), x = models("Lfm2"), torch.randn(2, 9, 16)
    compiled = torch.compile(model.model.layers[0].conv, fullgraph=True, backend="aot_eager")
    assert_same(compiled(x), stock.model.layers[0].conv(x))
    assert len(launches) == 1


@torch.no_grad()
def test_another_activation_is_left_to_the_library(launches):
    (stock, model), ids = models("Mamba", hidden_act="gelu"), torch.randint(16, (2, 5))
    assert_same(model(ids).logits, stock(ids).logits)
    assert not launches and all(row.status == "left" and "gelu" in row.detail for row in ck.report(model))


def test_with_the_kernels_package(tmp_path):
    """That package wraps the library's functions in modules, and only a fresh process can import it."""
    script = f"""
import torch, transformers, ckbuilder.torch as ck
model = transformers.MambaModel(transformers.MambaConfig(**{SIZES}))
ids = torch.randint(16, (2, 5))
expected = model(ids).last_hidden_state
torch.testing.assert_close(ck.convert(ck.convert(model))(ids).last_hidden_state, expected, rtol=1e-4, atol=1e-4)
assert [row.status for row in ck.report(model)] == ["converted"] * 2
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
