import pytest
import torch
from torch import nn
from torch.testing import assert_close

import refluent as rf


def test_a_chain_calls_modules_and_functions_in_order():
    first, last = rf.Dense(3, 4), nn.Linear(4, 2)
    chain, x = rf.Chain(first, torch.tanh, lambda y: y + 1, head=last), torch.randn(5, 3)
    assert torch.equal(chain(x), last(first(x).tanh() + 1))
    assert list(chain.state_dict()) == ["0.weight", "0.bias", "head.weight", "head.bias"]
    assert rf.Chain()(x) is x


def test_a_chain_is_indexed_by_position_name_and_slice():
    first, last = rf.Dense(3, 4), rf.Dense(4, 2)
    chain, x = rf.Chain(first, torch.tanh, head=last), torch.randn(5, 3)
    assert list(chain) == [first, torch.tanh, last]
    assert chain[-1] is chain["head"] is chain.head is chain[1:]["head"] is last
    assert torch.equal(chain[1:](chain[:1](x)), chain(x))
    with pytest.raises(KeyError, match=r"no layer 'tail'.*'head'"):
        chain["tail"]
    with pytest.raises(IndexError, match="has 3 layers"):
        chain[3]


def test_replacing_a_layer_keeps_the_order():
    chain = rf.Chain(torch.neg, rf.Dense(2, 2), head=rf.Dense(2, 1))
    chain[0], chain[1] = rf.Scale(2), torch.abs
    assert list(chain.state_dict()) == ["0.weight", "0.bias", "head.weight", "head.bias"]
    x = torch.randn(2)
    assert torch.equal(chain(x), chain.head(x.abs()))


def test_layers_are_added_as_to_a_sequential():
    chain = rf.Chain(torch.neg).append(torch.relu)
    chain.add_module("last", nn.Threshold(0.5, 7))
    assert chain(torch.tensor([1.0, -2.0])).tolist() == [7, 2]


def test_a_layer_used_twice_runs_twice_and_counts_once():
    layer, x = rf.Dense(2, 2), torch.randn(2)
    chain = rf.Chain(layer, layer)
    assert torch.equal(chain(x), layer(layer(x)))
    assert repr(chain).endswith("Total: 6 parameters")


def test_the_first_layer_takes_all_the_arguments():
    assert rf.Chain(torch.add, torch.neg)(torch.tensor(1), 2, alpha=3).item() == -7


def test_results_pass_on_as_they_are():
    lstm, xs = nn.LSTM(2, 3), torch.randn(4, 1, 2)
    ys, state = lstm(xs)
    assert_close(rf.Chain(lstm, rf.outputs)(xs), ys)
    assert_close(rf.Chain(lstm, rf.last_state)(xs), state)
    with pytest.raises(TypeError, match=r"rf\.outputs or rf\.last_state") as caught:
        rf.Chain(lstm, rf.Dense(3, 1))(xs)
    assert caught.value.__notes__ == ["In layer 1 of a Chain: Dense"]
    with pytest.raises(TypeError, match="straight after the recurrent layer"):
        rf.outputs(torch.ones(2, 3))


def test_a_chain_prints_as_its_constructor():
    chain = rf.Chain(
        rf.Conv(1, 2, (3, 3), torch.relu, stride=2, padding="same", bias=False),
        rf.Parallel(torch.add, rf.BatchNorm(2, momentum=0.5), rf.Chain()),
        up=rf.ConvTranspose(2, 2, (2, 2), stride=(2, 3), padding=((0, 1), 0), output_padding=1),
        head=rf.Dense(100, 20).requires_grad_(False),
    )
    lines = [" ".join(line.split()) for line in repr(chain).splitlines()]
    assert lines[1] == (
        "Conv(1, 2, (3, 3), relu, stride=2, padding='same', bias=False), # 18 parameters"
    )
    assert lines[-1] == ") # Total: 2,060 parameters, 2,020 frozen"
    names = {name: getattr(rf, name) for name in rf.layers.__all__}
    rebuilt = eval(repr(chain), names | {"relu": torch.relu, "add": torch.add})
    rebuilt.head.requires_grad_(False)
    assert repr(rebuilt) == repr(chain)


def test_parallel_spreads_its_inputs():
    x, y = torch.tensor(2.0), torch.tensor(3.0)
    both = rf.Parallel(None, torch.neg, square=torch.square)
    assert both(x) == (-2, 4)
    assert both(x, y) == both((x, y)) == (-2, 9)
    assert rf.Parallel(torch.sub, torch.square)(x, y) == -5
    with pytest.raises(ValueError, match=r"with 2 layers.*got 3"):
        both(x, y, x)


def test_a_connection_can_have_parameters():
    skip = rf.SkipConnection(rf.Dense(2, 3), nn.Bilinear(3, 2, 1))
    x = torch.randn(4, 2)
    assert torch.equal(skip(x), skip.connection(skip.layer(x), x))
    assert len(list(skip.parameters())) == 4
    assert rf.SkipConnection(torch.square)(torch.tensor(3.0)) == 12


def test_maxout():
    x = torch.tensor([-2.0, 0.5, 3.0])
    assert rf.Maxout(torch.neg, torch.square, torch.ones_like)(x).tolist() == [4, 1, 9]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rf.Chain([torch.neg]), r"got list\. Unpack it"),
        (lambda: rf.Chain(nn.ReLU), r"Pass an instance: ReLU\(\.\.\.\)"),
        (lambda: rf.Chain(forward=torch.neg), "cannot name a layer 'forward'"),
        (lambda: rf.Parallel(torch.add), "at least one layer"),
        (lambda: rf.Maxout(), "at least one layer"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_a_tuple_that_reaches_one_of_torchs_layers_is_explained():
    with pytest.raises(TypeError, match=r"rf\.outputs"):
        rf.Chain(nn.GRU(2, 2), nn.Linear(2, 2))(torch.ones(3, 1, 2))
