"""Whatever needs an extra says how to install it, and no extra reports to its makers."""

import sys

import pytest
from support import ON_CPUS, ROOT, jpeg, make_folder, only_message, run
from videos import write_video

V1 = ROOT / "tests" / "fixtures" / "v1"
SONGS = ROOT / "tests" / "lyrics" / "moods.csv"
MODULES = {
    "detect": ["cv2"],
    "mood": ["fugashi", "simplemma", "tomotopy", "transformers", "unidic_lite"],
    "onnx": ["onnx", "onnxruntime", "onnxscript"],
    "s3": ["boto3", "botocore"],
}
COMMAND = "from facedist.cli.main import main; main()"


def without(extra, program, *arguments, cwd=None):
    hide = f"import sys; sys.modules.update(dict.fromkeys({MODULES[extra]}))"
    return run(sys.executable, "-c", f"{hide}; {program}", *arguments, cwd=cwd, check=False)


@pytest.mark.parametrize(
    ("extra", "line"),
    [
        ("detect", "pack photos out --align"),
        ("detect", "embed {onnx} photos --out out.npz"),
        ("detect", "compare {onnx} photos/a/1.jpg photos/a/1.jpg"),
        ("detect", "evaluate {onnx} {faces}/pairs.txt --align"),
        ("detect", "evaluate {onnx} IJBC"),
        (
            "detect",
            "train tiny data.shards={shards} run_dir=out evaluation.pairs={faces}/pairs.txt evaluation.align=true",
        ),
        ("detect", "expression {onnx} video.mp4"),
        ("detect", "playlist {songs} --face video.mp4 --model {onnx}"),
        ("onnx", "embed {onnx} photos --aligned --out out.npz"),
        ("onnx", "evaluate {onnx} {faces}/pairs.txt"),
        ("onnx", "expression {onnx} photos/a/1.jpg"),
        ("onnx", "export {export} out --onnx"),
        ("s3", "info s3://bucket/set"),
        ("s3", "pack s3://bucket/set.tar out"),
        ("s3", "index s3://bucket/set.tar out"),
        ("s3", "train tiny data.shards=s3://bucket/set run_dir=out"),
        ("mood", "playlist {songs} --negativity 1"),
        ("mood", "playlist {songs} --list-topics"),
    ],
)
def test_a_command_names_its_missing_extra_and_leaves_nothing(extra, line, faces, shards, tmp_path):
    make_folder(tmp_path, {"photos/a/1.jpg": jpeg(0), "IJBC/meta/ijbc_face_tid_mid.txt": b""})
    write_video(tmp_path / "video.mp4", [(None, 0.2)])
    places = {
        "onnx": V1 / "export/model.onnx",
        "export": V1 / "export",
        "faces": faces,
        "shards": shards,
        "songs": SONGS,
    }
    result = without(extra, COMMAND, *(word.format(**places) for word in line.split()), cwd=tmp_path)
    assert f"pip install 'facedist[{extra}]'" in only_message(result)
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize("extra", ["detect", "onnx"])
def test_the_python_api_names_a_missing_extra(extra):
    program = "import facedist, numpy; facedist.load_model(sys.argv[1]).embed(numpy.zeros((112, 112, 3), 'uint8'))"
    error = without(extra, program, V1 / "export/model.onnx").stderr.splitlines()[-1]
    assert error.startswith("facedist.errors.ConfigError")
    assert f"pip install 'facedist[{extra}]'" in error


@pytest.mark.parametrize(("asked", "used"), [("1500000000", 86400), ("30", 30)])
def test_the_hubs_wait_fits_its_http_client(asked, used):
    program = "import facedist, huggingface_hub.constants as hub; print(hub.HF_HUB_ETAG_TIMEOUT)"
    assert int(run(sys.executable, "-c", program, env={"HF_HUB_ETAG_TIMEOUT": asked}).stdout) == used


def test_onnxruntime_never_starts_with_its_telemetry_on(faces, tmp_path):
    """The hook ends the command before such an import, so that even a failure sends nothing."""
    guard = (
        "import os, sys; sys.addaudithook(lambda event, what: event == 'import' and what[0].startswith('onnxruntime') "
        "and os.environ.get('ORT_DISABLE_TELEMETRY') != '1' and os._exit(9))"
    )
    env = ON_CPUS | {"ORT_DISABLE_TELEMETRY": None, "HOME": str(tmp_path), "XDG_CACHE_HOME": None}
    arguments = ["embed", V1 / "export/model.onnx", faces / "test", "--aligned", "--out", "out.npz"]
    run(sys.executable, "-c", f"{guard}; {COMMAND}", *arguments, env=env, cwd=tmp_path)
    assert not list(tmp_path.rglob("Microsoft"))  # where it keeps the machine's id
