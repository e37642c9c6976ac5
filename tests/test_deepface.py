"""DeepFace and its locally connected layers. test_presets.py holds it to the contract of all backbones."""

import shutil

import pytest
import torch
from support import FACEDIST, metrics, run

from facedist.backbones.embedder import Embedder
from facedist.backbones.locally_connected import LocallyConnected
from facedist.config.schema import Model
from facedist.packing.pack import pack


def test_the_layers_have_the_papers_shapes():
    with torch.device("meta"):
        backbone, sides = Embedder(Model(backbone="deepface")).backbone, {}
        for name, layer in backbone.network.named_children():
            layer.register_forward_hook(lambda _, __, output, name=name: sides.update({name: tuple(output.shape)}))
        backbone(torch.empty(2, 3, 152, 152))
    assert backbone.input_size == 152
    assert sides == {
        "c1": (2, 32, 142, 142),
        "m2": (2, 32, 71, 71),
        "c3": (2, 16, 63, 63),
        "l4": (55, 55, 16, 2),
        "l5": (25, 25, 16, 2),
        "l6": (21, 21, 16, 2),
        "f7": (2, 4096),
        "dropout": (2, 4096),
    }
    assert (backbone.network.m2.kernel_size, backbone.network.m2.stride) == (3, 2)
    sizes = {name: sum(map(torch.numel, layer.parameters())) for name, (layer,) in backbone.network.layer_groups()}
    assert sizes == {
        "c1": 32 * (11 * 11 * 3 + 1),
        "c3": 16 * (9 * 9 * 32 + 1),
        "l4": 55 * 55 * 16 * (9 * 9 * 16 + 1),
        "l5": 25 * 25 * 16 * (7 * 7 * 16 + 1),
        "l6": 21 * 21 * 16 * (5 * 5 * 16 + 1),
        "f7": 4096 * (21 * 21 * 16 + 1),
    }
    assert sum(map(torch.numel, backbone.parameters())) == 102_412_864


@pytest.mark.parametrize("size", [71, 72, 77])
def test_the_features_are_normalised_at_any_size(size):
    settings = Model(backbone="deepface", input_size=size, args={"channels": 4, "num_features": 32})
    features = Embedder(settings).features(255 * torch.rand(3, 112, 112, 3))
    torch.testing.assert_close(features.square().mean(1), torch.ones(3))
    assert features.min() == 0


def position_by_position(layer, maps):
    sides, kernel, stride = range(layer.output_side), layer.weight.shape[3], layer.stride
    outputs = [
        torch.einsum(
            "oxyc,yxcn->on", layer.weight[row, column], maps[row * stride :, column * stride :][:kernel, :kernel]
        )
        for row in sides
        for column in sides
    ]
    return torch.stack(outputs).unflatten(0, (len(sides), -1)) + layer.bias[..., None]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.float32, 1e-6), (torch.bfloat16, 0.02)]
)
@pytest.mark.parametrize(
    ("side", "inputs", "outputs", "kernel", "stride", "images"),
    [(13, 16, 16, 9, 1, 5), (12, 3, 5, 7, 2, 1), (11, 1, 2, 2, 3, 3), (5, 2, 1, 5, 1, 2), (3, 2, 3, 1, 1, 4)],
)
def test_a_layer_equals_a_plain_loop(side, inputs, outputs, kernel, stride, images, dtype, tolerance):
    layer = LocallyConnected(side, inputs, outputs, kernel, stride).double()
    for weight in layer.parameters():
        weight.data.normal_()
    maps = torch.randn(images, inputs, side, side).double().permute(2, 3, 1, 0).requires_grad_()
    expected = position_by_position(layer, maps)
    found, upstream, leaves = layer(maps.to(dtype)), torch.randn(expected.shape), [maps, *layer.parameters()]
    assert found.dtype == dtype
    sides = [(output, *torch.autograd.grad(output, leaves, upstream)) for output in (found, expected)]
    for ours, plain in zip(*sides, strict=True):
        assert (ours - plain).norm() < tolerance * plain.norm()


def test_a_layer_keeps_only_its_input_and_weights_for_the_backward_pass():
    layer, maps, kept = LocallyConnected(20, 4, 4, 9), torch.randn(20, 20, 4, 8, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        layer(maps)
    assert sum(kept) == maps.numel() + layer.weight.numel()


def test_the_compiler_is_told_the_truth_about_the_operator():
    maps, weight = torch.randn(7, 7, 2, 3, requires_grad=True), torch.randn(3, 3, 4, 3, 3, 2, requires_grad=True)
    assert set(torch.library.opcheck(torch.ops.facedist.locally_connected, (maps, weight, 2)).values()) == {"SUCCESS"}


@pytest.mark.slow
def test_the_recipe_fits_a_few_real_faces_at_full_size(fer2013, tmp_path):
    pack(fer2013, tmp_path / "shards", split="train")
    few = ["data.max_images=14", "global_batch_size=14", "epochs=8", "log_every=1", "schedule.warmup_steps=2"]
    few += ["augmentation={flip: false}", f"data.shards={tmp_path / 'shards'}", f"run_dir={tmp_path / 'run'}"]
    log = run(*FACEDIST, "train", "fer2013-deepface", *few).stderr
    first, *_, last = metrics(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")  # over a gigabyte
    print(first, last)
    assert first["accuracy/expression"] < 0.5
    assert last["accuracy/expression"] == 1
    assert f"loss {last['loss']:.3f}  accuracy 100.0%" in log
    assert last["loss"] < 0.3 * first["loss"]
