import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_metric_learning.losses import ArcFaceLoss, CosFaceLoss

from facedist.heads.centers import Centers, class_range, initial_centers, sampled_count
from facedist.heads.margins import AdaFace, CombinedMargin
from facedist.heads.partial_fc import PartialFC
from facedist.heads.row_optimizers import RowAdamW, RowSGD

CPU = torch.device("cpu")
MARGINS = {
    "cosface": CombinedMargin(cosine_margin=0.4),
    "arcface": CombinedMargin(angular_margin=0.5),
    "combined": CombinedMargin(1, 0.3, 0.2),
    "shrunk": CombinedMargin(0.9, 0.4, 0.15),
    "stretched": CombinedMargin(2, 1, 0),
    "adaface": AdaFace(0.4, 0.333),
}


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def centers(classes, num_sampled=None, size=16, seed=0):
    return Centers(classes, size, RowSGD(0, 0.9), num_sampled=num_sampled or len(classes), seed=seed, device=CPU)


@pytest.mark.parametrize(
    ("margin", "peer"),
    [
        ("cosface", CosFaceLoss(101, 16, margin=0.4, scale=64)),
        ("arcface", ArcFaceLoss(101, 16, margin=0.5, scale=64)),
    ],
)
@pytest.mark.parametrize("pull", [0, 100, -300], ids=["random", "near their centres", "past pi"])
def test_loss_and_gradient_agree_with_pytorch_metric_learning(margin, peer, pull):
    torch.manual_seed(0)
    head, labels = PartialFC(centers(range(101)), MARGINS[margin], 64), torch.randint(101, (37,))
    embeddings = (torch.randn(37, 16) + pull * head.centers.weight[labels]).requires_grad_()
    peer.weight.data = head.centers.weight.clone()
    head.begin_step(labels[None], 0)
    ours, theirs = head.loss(embeddings, 0), peer(embeddings, labels)
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, embeddings) for loss in (ours, theirs)), rtol=1e-3, atol=1e-5
    )


def errors_against_float64(optimizer, classes, sampled, shape, size, scale=64, device=CPU, **options):
    """The relative errors of the losses, the embeddings' gradients and two updates. `shape` is [passes, images]."""
    generator = torch.Generator().manual_seed(classes)
    ours = Centers(range(classes), size, optimizer, num_sampled=sampled, seed=0, device=device, **options)
    head = PartialFC(ours, MARGINS["cosface"], scale, options.get("compiled", False))
    start = ours.weight.cpu().double()
    rows = [row.clone().requires_grad_() for row in start]  # torch passes over those that have no gradient
    if isinstance(optimizer, RowSGD):
        theirs = torch.optim.SGD(rows, 1e-5, momentum=optimizer.momentum, weight_decay=optimizer.weight_decay)
    else:
        theirs = torch.optim.AdamW(rows, 1e-5, weight_decay=optimizer.weight_decay)
    found, expected = [], []
    for step in range(2):
        labels = torch.randint(classes, shape, generator=generator)
        labels[:, -1], labels[0, 0] = 0, classes - 1  # one class in every pass, and both ends
        chosen = ours.select(labels.to(device), step).rows
        chosen = list(range(classes)) if chosen is None else chosen.tolist()
        head.begin_step(labels.to(device), step)
        for number, own in enumerate(labels):
            embeddings = torch.randn(len(own), size, generator=generator)
            fast, exact = embeddings.to(device, copy=True).requires_grad_(), embeddings.double().requires_grad_()
            targets = torch.tensor([chosen.index(label) for label in own.tolist()])
            cosines = F.normalize(exact) @ F.normalize(torch.stack([rows[row] for row in chosen])).T
            plain = F.cross_entropy(scale * (cosines - 0.4 * F.one_hot(targets, len(chosen))), targets)
            for loss, leaf, results in ((head.loss(fast, number), fast, found), (plain, exact, expected)):
                loss.backward()
                results.append((loss.detach().cpu()[None], leaf.grad.cpu()))
        head.end_step(1e-5)
        theirs.step()
        theirs.zero_grad()
    found, expected = ([torch.cat(parts) for parts in zip(*side, strict=True)] for side in (found, expected))
    pairs = [*zip(found, expected, strict=True), (ours.weight.cpu() - start, torch.stack(rows).detach() - start)]
    return [((ours - exact).norm() / exact.norm()).item() for ours, exact in pairs]


SGD, ADAMW = RowSGD(0.1, 0.9), RowAdamW(0.1, 0.9, 0.999)


@pytest.mark.parametrize("optimizer", [SGD, RowSGD(0, 0), ADAMW], ids=["sgd", "no momentum", "adamw"])
@pytest.mark.parametrize(
    ("classes", "sampled", "block_rows", "shape", "size"),
    [
        (2, 2, 1, (1, 3), 5),  # a block that holds nothing but a sample's own class
        (64, 64, 16, (1, 1), 16),
        (101, 101, 100, (1, 37), 17),
        (101, 101, 7, (3, 5), 3),
        (5, 5, None, (2, 33), 8),
        (257, 43, 8, (2, 13), 31),
        (4099, 4099, None, (1, 9), 12),
    ],
)
def test_blocks_of_any_size_equal_a_float64_softmax(optimizer, classes, sampled, block_rows, shape, size):
    loss, gradient, update = errors_against_float64(optimizer, classes, sampled, shape, size, 16, block_rows=block_rows)
    assert max(loss, gradient) < 1e-5
    assert update < 1e-3  # fp32 rounds a step this small as it is added


def test_the_largest_scale_does_not_overflow():
    assert max(errors_against_float64(SGD, 101, 101, (1, 37), 17, 1000, block_rows=7)) < 1e-3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("sampled", "dtype", "tolerance"), [(101, torch.float32, 1e-3), (59, torch.bfloat16, 0.03)])
@pytest.mark.slow
def test_compiled_blocks_equal_a_float64_softmax(device, sampled, dtype, tolerance):
    options = {"device": torch.device(device), "dtype": dtype, "compiled": True, "block_rows": 24}
    assert max(errors_against_float64(SGD, 101, sampled, (2, 13), 17, 16, **options)) < tolerance


@pytest.mark.parametrize("margin", MARGINS)
@pytest.mark.parametrize("norm", [0.0, 20.0, 1000.0])
def test_a_margin_never_rewards_a_wider_angle_and_has_a_finite_gradient(margin, norm):
    cosines = torch.linspace(-1, 1, 2001, requires_grad=True)
    lowered = MARGINS[margin](cosines, torch.full_like(cosines, norm))
    assert (lowered.diff() >= -1e-6).all()
    assert torch.autograd.grad(lowered.sum(), cosines)[0].isfinite().all()


def test_the_combined_margin_follows_its_formula():
    lowered = MARGINS["shrunk"](torch.tensor([0.5]), torch.ones(1))
    assert lowered.item() == pytest.approx(math.cos(0.9 * math.pi / 3 + 0.4) - 0.15, abs=1e-6)


@pytest.mark.parametrize("margin", MARGINS)
def test_embeddings_on_or_opposite_their_centres_give_finite_updates(margin):
    head, labels = PartialFC(centers(range(6)), MARGINS[margin], 64), torch.arange(6)
    embeddings = (head.centers.weight * torch.tensor([1, -1, 1, -1, 0, 1e4])[:, None]).requires_grad_()
    head.begin_step(labels[None], 0)
    head.loss(embeddings, 0).backward()
    head.end_step(0.1)
    assert embeddings.grad.isfinite().all()
    assert head.centers.weight.isfinite().all()


@pytest.mark.parametrize("seed", range(20))
def test_sampling_keeps_every_positive_at_a_fixed_size(seed):
    generator = torch.Generator().manual_seed(seed)
    classes = range(300, 500)
    labels = torch.randint(*((300, 500) if seed % 2 else (0, 900)), (2, 15), generator=generator)
    selection = centers(classes, sampled_count(200, 0.1, 30)).select(labels, seed)
    owned = (labels >= 300) & (labels < 500)
    assert len(selection.rows.unique()) == len(selection.blocks[0].places) == 30
    assert torch.equal(selection.rows[selection.columns[owned]] + 300, labels[owned])
    assert (selection.columns[~owned] == -1).all()


def test_negatives_depend_on_seed_and_step_alone_and_are_uniform():
    labels = torch.zeros(1, 2, dtype=torch.long)
    ours, again, other = (centers(range(100), 20, seed=seed) for seed in (0, 0, 1))
    draws = [ours.select(labels, step).rows for step in range(1000)]
    assert torch.equal(draws[7], again.select(labels, 7).rows)
    assert not torch.equal(draws[7], other.select(labels, 7).rows)
    counts = torch.cat(draws).bincount()
    assert counts[0] == 1000
    assert 140 < counts[1:].min() <= counts[1:].max() < 245  # 192 +- 4 standard deviations


def test_memory_for_the_backward_scales_with_the_sample_rate():
    def saved_elements(rate):
        head, sizes = PartialFC(centers(range(20_000), sampled_count(20_000, rate, 64)), MARGINS["cosface"], 64), []
        head.begin_step(torch.arange(64)[None], 0)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: (sizes.append(saved.numel()), saved)[1], lambda saved: saved
        ):
            head.loss(torch.randn(64, 16, requires_grad=True), 0)
        return sum(sizes)

    assert saved_elements(0.1) / saved_elements(1) == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("world_size", [2, 3, 7])
def test_ranks_hold_each_class_once_and_start_it_alike(world_size):
    parts = [class_range(2503, rank, world_size) for rank in range(world_size)]
    assert [number for part in parts for number in part] == list(range(2503))
    together = torch.cat([initial_centers(part, 4, 0, CPU) for part in parts])
    assert torch.equal(together, initial_centers(range(2503), 4, 0, CPU))
