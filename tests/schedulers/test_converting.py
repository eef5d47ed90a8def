"""`nn.convert`, and other libraries' converters."""

import copy
import pickle

import pytest
import torch
from torch import fx
from torch.fx.experimental import optimization

from schedulers import functional, nn
from tests.conftest import DEVICE
from tests.schedulers.support import pinning, randn


def network():
    torch.manual_seed(0)
    norms = [
        torch.nn.BatchNorm2d(4),
        torch.nn.GroupNorm(2, 4),
        torch.nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        torch.nn.Sequential(torch.nn.LayerNorm(3), torch.nn.RMSNorm(3)),
    ]
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1, bias=False), *norms).to(DEVICE, torch.float64)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return model


def images(seed=0):
    return randn(2, 4, 3, 3, dtype=torch.float64, seed=seed)


def test_a_converted_model_keeps_its_tensors_and_hooks_and_trains_alike():
    model, torchs, seen = network(), network(), []
    model[1].register_forward_hook(lambda module, *_: seen.append(module))
    before = model.state_dict(keep_vars=True)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, torchs)]
    assert nn.convert(model) is model
    assert repr(model) == repr(torchs)
    assert list(map(id, model.state_dict(keep_vars=True).values())) == list(map(id, before.values()))
    with pinning() as used:
        for each, optimizer in zip((model, torchs), optimizers, strict=True):
            each(images()).sin().sum().backward()
            optimizer.step()
    norms = {"batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"}
    assert {problem.op for problem, _ in used} >= norms | {f"{op}_backward" for op in norms}
    assert seen == [model[1]]
    torch.testing.assert_close(dict(model.state_dict()), dict(torchs.state_dict()))


def test_what_convert_takes_and_leaves():
    class Own(torch.nn.LayerNorm):
        pass

    marked, fused = torch.nn.LayerNorm(3), nn.LayerNorm(3, activation="relu")
    marked.activation = "relu"  # for the model's own code to read
    model = nn.convert(
        nn.convert(torch.nn.Sequential(Own(3), marked, fused, torch.nn.SyncBatchNorm(3).eval()))
    )
    assert list(map(type, model)) == [Own, torch.nn.LayerNorm, nn.LayerNorm, nn.SyncBatchNorm]
    assert (fused.activation, fused.keep_layout, model[3].training) == ("relu", True, False)
    alone = pickle.loads(pickle.dumps(nn.convert(torch.nn.BatchNorm1d(3))))
    assert (type(alone), alone.num_features, alone.keep_layout) == (nn.BatchNorm1d, 3, False)
    with pytest.raises(TypeError, match="Module, not list"):
        nn.convert([alone])


LAYOUTS = {
    "transposed": lambda x: x.mT,
    "channels-last": lambda x: x.permute(0, 3, 1, 2),
    "a slice of channels-last": lambda x: torch.cat([x, x], 3).permute(0, 3, 1, 2)[:, :4],
    "tokens": lambda x: x[0].mT,
    "columns": lambda x: x[0, 0].mT,
}


def check_strides(name, layout, dtype=torch.float32, training=True, **options):
    x = LAYOUTS[layout](randn(4, 4, 4, 4, dtype=dtype))
    name += "" if name in ("GroupNorm", "LayerNorm", "RMSNorm") else "2d" if x.dim() == 4 else "1d"
    torchs = getattr(torch.nn, name)(*[2] * (name == "GroupNorm"), 4, **options).train(training)
    torchs = torchs.to(DEVICE, torch.float32 if name.startswith("Batch") else dtype)
    y, expected = nn.convert(copy.deepcopy(torchs))(x), torchs(x)
    assert y.stride() == expected.stride()
    torch.testing.assert_close(y, expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["BatchNorm", "InstanceNorm", "GroupNorm", "LayerNorm", "RMSNorm"])
def test_a_converted_norms_result_has_torchs_strides(name, layout):
    check_strides(name, layout)


@pytest.mark.gpu
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_converted_batch_norm_has_torchs_strides_with_cudnn_and_without(layout, dtype, affine, training):
    check_strides("BatchNorm", layout, dtype, training, affine=affine)


def test_a_view_after_a_layer_norm_of_tokens_and_the_way_to_keep_their_layout():
    tokens, norm = randn(2, 8, 3, 3).flatten(2).transpose(1, 2), torch.nn.LayerNorm(8, device=DEVICE)
    torch.testing.assert_close(nn.convert(copy.deepcopy(norm))(tokens).view(-1, 8), norm(tokens).view(-1, 8))
    for keeping in (nn.convert(norm, keep_layout=True), nn.LayerNorm(8, device=DEVICE)):
        assert keeping(tokens).stride() == tokens.stride()


def test_fx_sees_the_graph_that_it_saw_before_and_hooks_and_modes_stay_live():
    model, torchs = nn.convert(network()), network()
    for each in (model, torchs):
        each[1].register_forward_hook(lambda module, x, y: y * y)
    traced = fx.symbolic_trace(model)
    assert str(traced.graph) == str(fx.symbolic_trace(torchs).graph)
    for training in (True, False):
        torch.testing.assert_close(traced.train(training)(images()), torchs.train(training)(images()))


def test_fx_traces_fused_modules_functions_and_a_norm_of_a_constant():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.other = nn.BatchNorm2d(4, activation="relu"), nn.LayerNorm(3)
            self.table = torch.nn.Buffer(images(1))

        def forward(self, x):
            y = self.norm(x, residual=x) + self.other(self.table)
            return (
                functional.var_mean(y, axis=1)[0]
                + functional.layer_norm(input=x, normalized_shape=(3,))[:, 0]
            )

    for model in (Block(), nn.convert(torch.nn.GroupNorm(2, 4))):
        traced = pickle.loads(pickle.dumps(fx.symbolic_trace(model.to(DEVICE, torch.float64))))
        assert torch.equal(traced(images()), model(images()))


def test_a_converted_model_gives_per_sample_gradients_and_a_gradient_penalty():
    def results(model):
        def loss(parameters, x):
            return torch.func.functional_call(model, parameters, x[None]).sin().sum()

        per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(
            dict(model.named_parameters()), images()
        )
        x = images().requires_grad_()
        (dx,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
        return per_sample, torch.autograd.grad(dx.square().sum(), list(model.parameters()))

    torch.testing.assert_close(results(nn.convert(network().eval())), results(network().eval()))


def test_a_converted_model_compiles_whole():
    class Reads(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.last = network(), nn.BatchNorm2d(4, activation="relu", device=DEVICE).double()

        def forward(self, x):
            return self.last(self.body(x)) * self.last.num_features

    torch.compiler.reset()
    x = images().contiguous(memory_format=torch.channels_last)
    compiled = torch.compile(nn.convert(Reads()), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), Reads()(x))


def foreign(name):
    if name == "torch":
        return torch.nn.SyncBatchNorm.convert_sync_batchnorm
    return getattr(
        pytest.importorskip("timm.layers.norm_act" if "split" not in name else "timm.layers"), name
    )


@pytest.mark.parametrize(
    "name", ["torch", "convert_sync_batchnorm", "freeze_batch_norm_2d", "convert_splitbn_model"]
)
def test_no_converter_drops_an_activation_in_silence(name):
    fused = nn.BatchNorm2d(4, activation="relu")
    holder = torch.nn.Sequential(fused)
    for model in (fused, holder, nn.SyncBatchNorm(4, activation="silu")):
        with pytest.raises(TypeError, match="would drop the activation"):
            foreign(name)(model)
    assert (holder[0], fused.num_features) == (fused, 4)
    assert not isinstance(foreign(name)(nn.BatchNorm2d(4)), nn.BatchNorm2d)  # nothing is lost


def folded_by_hand(norm):
    return norm.weight / (norm.running_var + norm.eps).sqrt()


def rebuilt_by_hand(norm):
    new = torch.nn.GroupNorm(2, 4, norm.eps)
    new.load_state_dict(norm.state_dict())
    return new


def frozen_by_hand(norm):
    return [norm.num_features, norm.weight, norm.bias, norm.running_mean, norm.running_var]


def folded_by_timm(norm):
    block = pytest.importorskip("timm.models.levit").ConvNorm(4, 4).eval()
    block.bn = norm
    return block.fuse()


def quantized(name):
    def convert(norm):
        norm.activation_post_process = torch.ao.quantization.MinMaxObserver()
        norm.activation_post_process(torch.arange(2.0))
        return getattr(torch.ao.nn.quantized, name).from_float(norm)

    return convert


@pytest.mark.parametrize(
    ("kind", "convert"),
    [
        ("BatchNorm2d", lambda norm: torch.nn.utils.fuse_conv_bn_eval(torch.nn.Conv2d(4, 4, 1).eval(), norm)),
        ("BatchNorm1d", lambda norm: torch.nn.utils.fuse_linear_bn_eval(torch.nn.Linear(4, 4).eval(), norm)),
        ("BatchNorm2d", folded_by_timm),
        ("BatchNorm2d", folded_by_hand),
        ("SyncBatchNorm", frozen_by_hand),
        ("GroupNorm", rebuilt_by_hand),
        *((kind, quantized(kind)) for kind in ("BatchNorm2d", "InstanceNorm2d", "GroupNorm", "LayerNorm")),
        ("RMSNorm", lambda norm: (norm.weight, norm.eps)),
    ],
)
def test_no_norm_is_folded_or_rebuilt_without_its_activation(kind, convert):
    options = {"affine": True} if kind.startswith("Instance") else {}
    norm = getattr(nn, kind)(*[2] * (kind == "GroupNorm"), 4, activation="silu", **options).eval()
    for each in (norm, copy.deepcopy(norm)):
        with pytest.raises(TypeError, match=f"would drop the activation of a schedulers.nn.{kind}"):
            convert(each)
    norm.activation = None  # as the error advises
    assert convert(norm) is not None


def test_converters_that_take_only_torchs_own_classes_leave_ours_or_name_it():
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, activation="relu"))
    model.to(DEVICE, torch.float64).eval()
    assert torch.equal(optimization.fuse(model)(images()), model(images()))
    with pytest.raises(AssertionError, match=r"schedulers\.nn\.modules\.BatchNorm2d"):
        torch.ao.quantization.fuse_modules(model, ["0", "1"])


def test_code_that_drops_no_activation_may_read_and_write_the_settings():
    class Own(nn.BatchNorm1d):
        def scale(self):
            return self.weight / (self.running_var + self.eps).sqrt()

    def described(norm):
        return norm.eps, norm.num_features, norm.momentum

    def knowing(norm):
        return norm.weight / (norm.running_var + norm.eps).sqrt(), norm.activation

    def applying(norm, x):
        return (x * norm.weight / (norm.running_var + norm.eps).sqrt()).relu()

    norm, x = Own(4, activation="relu", device=DEVICE).eval(), randn(3, 4)
    norm.eps = 3.0
    assert described(norm) == (3.0, 4, 0.1)
    assert "eps=3.0" in repr(norm)
    assert norm.scale().tolist() == knowing(norm)[0].tolist() == [0.5] * 4
    torch.testing.assert_close(norm(x), applying(norm, x))


@pytest.mark.parametrize("convert", [nn.convert_sync_batchnorm, nn.SyncBatchNorm.convert_sync_batchnorm])
def test_our_converter_keeps_activations_ours_and_timms(convert):
    timms = pytest.importorskip("timm.layers").BatchNormAct2d(4, act_layer="silu")
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(4), nn.BatchNorm2d(4, activation="relu"), timms)
    before, group = copy.deepcopy(model.to(DEVICE, torch.float64)), object()
    assert convert(convert(model), group) is model
    assert all(isinstance(each, nn.SyncBatchNorm) and each.process_group is group for each in model)
    torch.testing.assert_close(model(images()), before(images()))
    torch.testing.assert_close(dict(model.state_dict()), dict(before.state_dict()))
    with pytest.raises(TypeError, match="would drop the activation"):
        foreign("freeze_batch_norm_2d")(timms)


class Doubling(torch.nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * 2


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (Doubling(4), "1, a Doubling: it has a forward of its own"),
        (torch.nn.LazyBatchNorm2d(), "run the model once"),
        (torch.nn.utils.parametrizations.weight_norm(torch.nn.BatchNorm2d(4)), "parametrizations"),
    ],
    ids=["forward", "lazy", "parametrized"],
)
def test_a_batch_norm_that_cannot_be_synced_is_named_before_anything_changes(module, cause):
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(4), module)
    with pytest.raises(TypeError, match=cause):
        nn.convert_sync_batchnorm(model)
    assert type(model[0]) is torch.nn.BatchNorm2d
