"""Small models in each of the forms that MODEL can take, and the commands run in this process."""

import hashlib

import numpy as np
import torch
from safetensors.torch import save_file

from facedist.backbones.embedder import Embedder
from facedist.checkpoint import store
from facedist.cli.main import main
from facedist.config.loader import load_config
from facedist.faces.synthetic import draw_face

CNN = {"backbone": "timm:resnet10t", "args": {"channels": [8, 8, 16, 16], "stem_width": 8}, "input_size": 56}


def drawn(count, size=112):
    return np.stack([np.asarray(draw_face(person, 0).resize((size, size))) for person in range(count)])


def write_run(run_dir, settings=CNN, crops=None, **later):
    """A run at step 7, with random weights and the BatchNorm statistics of `crops`. `later` changes only its record."""
    config = load_config("tiny", [f"data.shards={run_dir}/private-shards", f"run_dir={run_dir}"])
    config.model = type(config.model)(**{"embedding_size": 24, **settings})
    embedder = Embedder(config.model)
    for module in embedder.modules():
        module.momentum = 1
    with torch.no_grad():
        for parameter in embedder.parameters():  # some start at zero, which would hide a whole branch
            parameter += 0.02 * torch.randn_like(parameter)
        embedder(torch.from_numpy(drawn(6) if crops is None else crops))
    config.model = config.model.model_copy(update=later)
    sizes = {"step": 7, "world_size": 1, "image_size": 112, "num_classes": 5, "scored_since": 0}
    record = store.CheckpointRecord(config=config, data_fingerprint="", unlogged={}, **sizes)
    checkpoint = store.checkpoint_path(run_dir, 7)
    staging = store.staging_path(checkpoint, "test")
    staging.mkdir(parents=True)
    save_file(
        {name: value.contiguous() for name, value in embedder.state_dict().items()}, staging / store.EMBEDDER_NAME
    )
    sums = {store.EMBEDDER_NAME: hashlib.sha256((staging / store.EMBEDDER_NAME).read_bytes()).hexdigest()}
    store.commit(staging, checkpoint, record, sums)
    return embedder.eval()


def raw(model, crops, flip=False):
    return np.concatenate(list(model.embed_each(crops, lambda crop: crop, flip=flip)))


def unit(vectors):
    vectors = np.asarray(vectors)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def assert_near(found, expected, error=1e-4):
    """Each embedding, by the share of its length."""
    expected = np.asarray(expected)
    assert found.shape == expected.shape
    assert (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max() < error


def command(capsys, *arguments, status=0):
    capsys.readouterr()
    try:
        main(list(map(str, arguments)))
    except SystemExit as end:
        output = capsys.readouterr()
        assert end.code == status, output.err
        return output


def refusal(capsys, *arguments):
    message = command(capsys, *arguments, status=1).err
    assert message.count("error: ") == 1
    return message
